// The side panel: the alerts, and what there is to know about the selected line.

import { element, format, surface, themed } from "./dom.js";

const WIDTH = 320;
const LEFT = 58;

export function alertList(marks, total, follow) {
  const item = (mark) =>
    element(
      "li",
      {},
      element(
        "button",
        { class: mark.handled ? "handled" : null, onclick: () => follow(mark) },
        element("strong", {}, `step ${mark.step} · ${mark.rule}`),
        element("span", {}, mark.message),
      ),
    );
  const more = total > marks.length && element("p", {}, `${total - marks.length} more are in alerts.jsonl.`);
  return [
    element("h2", {}, total ? `Alerts (${total})` : "No alerts"),
    total ? element("ul", { class: "alerts" }, ...marks.map(item)) : "",
    more || "",
  ];
}

export function detailsOf(details, { name, kind, stat, runs, onClose }) {
  const colours = [themed("first"), themed("second")];
  const row = (heading, cells, tag = "td") => element("tr", {}, element("th", {}, heading), ...cells.map((cell) => element(tag, {}, cell)));
  const keys = runs.map((run, index) => {
    const key = element("span", {}, `${index ? "┅" : "━"} ${run}`);
    key.style.color = colours[index];
    return key;
  });
  const curves = Object.entries(details.curves).flatMap(([label, series], index) => [
    element("h3", {}, `${label} by step`),
    chart(series, { height: index ? 64 : 104, colours, at: details.step, label: `${label} by step` }),
  ]);
  const { names, values } = details.profile;
  const profile = chart([values.flatMap((value, index) => (value == null ? [] : [[index, value]]))], {
    height: 104,
    colours,
    at: names.indexOf(name),
    ends: [names[0], names.at(-1)],
    label: `${stat} by depth`,
  });
  return [
    element("h2", {}, element("span", {}, `${kind} ${name}`), element("button", { "aria-label": "Close", onclick: onClose }, "✕")),
    runs.length > 1 ? element("p", { class: "keys" }, ...keys) : "",
    ...curves.slice(0, 2),
    element("h3", {}, `${stat} by depth, at step ${details.step}`),
    profile,
    element("h3", {}, "How it was merged"),
    element("ul", { class: "merging" }, ...details.merging.map((line) => element("li", {}, line))),
    element("p", { class: "formula" }, details.formula),
    ...curves.slice(2),
    element("h3", {}, `At step ${details.step}`),
    element(
      "table",
      {},
      runs.length > 1 && row("", runs, "th"),
      ...Object.entries(details.exact).map(([label, own]) => row(label, own.map((value) => format(value)))),
    ),
  ];
}

/** A line chart. It is logarithmic if the values are positive and far apart. */
function chart(series, { height, colours, at, ends, label }) {
  const canvas = element("canvas", { role: "img", "aria-label": label });
  const context = surface(canvas, WIDTH, height);
  const points = series.flat().map(([x, y]) => [x, Number(y)]);
  if (!points.length) return element("p", {}, "No values.");
  const extent = (list) => [list.reduce((a, b) => Math.min(a, b)), list.reduce((a, b) => Math.max(a, b))];
  const finite = points.map(([, y]) => y).filter(Number.isFinite);
  const [[first, last], [low, high]] = [extent(points.map(([x]) => x)), extent(finite.length ? finite : [0])];
  const logarithmic = low > 0 && high / low > 20;
  const lift = logarithmic ? Math.log : (y) => y;
  const bottom = height - 16;
  const xOf = (x) => LEFT + ((x - first) / (last - first || 1)) * (WIDTH - LEFT - 4);
  const yOf = (y) => (high > low ? bottom - ((lift(y) - lift(low)) / (lift(high) - lift(low))) * (bottom - 5) : bottom / 2);

  context.fillStyle = themed("line");
  for (const y of [5, bottom]) context.fillRect(LEFT, y, WIDTH - LEFT, 1);
  context.fillStyle = themed("faint");
  if (at >= first && at <= last) context.fillRect(xOf(at) - 0.5, 5, 1, bottom - 5);
  const shorten = (text) => (String(text).length > 20 ? `…${text.slice(-19)}` : text);
  context.fillText(shorten(ends?.[0] ?? first), LEFT, height - 2);
  context.textAlign = "right";
  context.fillText(shorten(ends?.[1] ?? last), WIDTH, height - 2);
  if (finite.length) {
    context.fillText(format(high, 3), LEFT - 6, 10);
    context.fillText(format(low, 3), LEFT - 6, bottom + 2);
  }
  if (logarithmic) context.fillText("log", LEFT - 6, bottom / 2 + 6);

  series.forEach((own, index) => {
    context.strokeStyle = colours[index];
    context.lineWidth = 1.5;
    context.lineJoin = "round";
    context.setLineDash(index ? [4, 3] : []);
    context.beginPath();
    let joined = false;
    for (const [x, text] of own) {
      const y = Number(text);
      context.fillStyle = Number.isFinite(y) ? colours[index] : Number.isNaN(y) ? "#ff3dd5" : themed("infinite");
      if (!Number.isFinite(y)) context.fillRect(xOf(x) - 1, 5, 2, 8);
      else if (own.length < 50) context.fillRect(xOf(x) - 1.5, yOf(y) - 1.5, 3, 3);
      if (Number.isFinite(y)) context[joined ? "lineTo" : "moveTo"](xOf(x), yOf(y));
      joined = Number.isFinite(y);
    }
    context.stroke();
  });
  return canvas;
}
