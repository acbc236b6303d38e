// What there is to know about the selected cell.

import { chart, stylesOfRuns } from "./chart.js";
import { element, format, themed } from "./dom.js";

const TALL = 104;
const SHORT = 64;

const heading = (text) => element("h3", {}, text);

/** `runs` are the names of the one or two that are shown. */
export function detailsOf(details, { name, kind, stat, runs }, actions) {
  const styles = stylesOfRuns();
  const [firstCurve, ...otherCurves] = Object.entries(details.curves).map(([title, series], index) => {
    const label = `${title} by step`;
    return [heading(label), chart(series, { height: index ? SHORT : TALL, styles, at: details.step, label })];
  });
  const close = element("button", { "aria-label": "Close", "data-key": "close", onclick: actions.deselect }, "✕");
  const toExperts = { class: "link", "data-key": "router", onclick: () => actions.showExperts(details.router) };
  return [
    element("h2", {}, element("span", {}, `${kind} ${details.row}`), close),
    element("p", { class: "reading" }, readingOf(details, stat)),
    details.withheld && element("p", { class: "withheld" }, `Left out at step ${details.step}: ${details.withheld}.`),
    ...(details.peers ? peersOf(details.peers, details.step) : []),
    runs.length > 1 && keysOf(runs, styles),
    ...(firstCurve ?? []),
    details.router && element("p", {}, element("button", toExperts, "Show the load of this layer's experts")),
    ...profileOf(details, name, stat, styles),
    heading("How it was merged"),
    element("ul", { class: "merging" }, ...details.merging.map((line) => element("li", {}, line))),
    element("p", { class: "formula" }, details.formula),
    ...otherCurves.flat(),
    heading(`At step ${details.step}`),
    tableOf(details.exact, runs),
  ];
}

function readingOf({ step, exact, member }, stat) {
  const title = member?.title ?? stat;
  return `step ${step}: ${title} ${(exact[title] ?? []).map((value) => format(value)).join(" against ")}`;
}

function keysOf(names, styles) {
  const keys = names.map((name, index) => {
    const key = element("span", {}, `${styles[index].isDashed ? "┅" : "━"} ${name}`);
    key.style.color = styles[index].colour;
    return key;
  });
  return element("p", { class: "keys" }, ...keys);
}

function profileOf({ profile, otherProfiles, step, member }, name, stat, styles) {
  const pointsOf = (values) => values.map((value, line) => [line, value]).filter(([, value]) => value != null);
  const series = [profile.values, ...otherProfiles].map(pointsOf);
  const lines = series.flat().map(([line]) => line).sort((a, b) => a - b);
  const ends = [lines[0], lines.at(-1)].map((line) => profile.names[line]);
  const label = `${member ? `${member.title} by ${member.noun}` : `${stat} by depth`}, at step ${step}`;
  return [heading(label), chart(series, { height: TALL, styles, at: profile.names.lastIndexOf(name), ends, label })];
}

function tableOf(exact, runs) {
  const row = (title, cells, tag) => element("tr", {}, element("th", {}, title), ...cells.map((cell) => element(tag, {}, cell)));
  const rows = Object.entries(exact).map(([title, values]) => row(title, values.map((value) => format(value)), "td"));
  return element("table", {}, runs.length > 1 && row("", runs, "th"), ...rows);
}

/** The ranks that an alert names against the others: at its step, and if stored, at all steps. */
function peersOf({ title, named, stat, ranks, values, replicas, hasReplicas }, step) {
  const [odd, usual] = [themed("alarm"), themed("first")];
  const parts = [];
  if (ranks.length) {
    const isNamed = new Set(named);
    const points = ranks.map((rank, index) => [rank, values[index]]);
    const series = [points.filter(([rank]) => !isNamed.has(rank)), points.filter(([rank]) => isNamed.has(rank))];
    const styles = [{ colour: usual, isJoined: false, dot: 5 }, { colour: odd, isJoined: false, dot: 7 }];
    const label = `${stat} by rank, at step ${step}`;
    const ends = [`rank ${ranks[0]}`, `rank ${ranks.at(-1)}`];
    const groups = [[title, series[1]], ["the others", series[0]]].filter(([, own]) => own.length);
    const keys = keysOf(groups.map(([name, own]) => `${name}: ${rangeOf(own)}`), styles.toReversed());
    parts.push(heading(label), keys, chart(series, { height: TALL, styles, ends, label }));
  } else {
    parts.push(element("p", { class: "hint" }, `The alert names ${title}. No other rank's value is stored with it.`));
  }
  if (replicas.length) {
    const unused = [{ colour: usual }, { colour: themed("ink") }, { colour: themed("faint") }, { colour: themed("second") }];
    const styles = replicas.map((replica) => (replica.isNamed ? { colour: odd } : unused.shift()));
    const label = `${stat} by step, of single replicas`;
    const curves = chart(replicas.map((replica) => replica.curve), { height: TALL, styles, at: step, label });
    parts.push(heading(label), keysOf(replicas.map((replica) => `replica ${replica.number}`), styles), curves);
  } else if (hasReplicas && ranks.length) {
    parts.push(element("p", { class: "hint" }, "With per_replica=True, other steps have this too."));
  }
  return [element("div", { class: "peers" }, ...parts)];
}

function rangeOf(points) {
  const values = points.map(([, value]) => Number(value));
  const finite = values.filter(Number.isFinite).sort((a, b) => a - b);
  const ends = new Set(finite.length ? [format(finite[0], 4), format(finite.at(-1), 4)] : []);
  const others = new Set(values.filter((value) => !Number.isFinite(value)).map((value) => format(value)));
  return [[...ends].join(" to "), ...others].filter(Boolean).join(", ");
}
