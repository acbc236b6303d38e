// The view, which is all that the user has chosen, and its place in the browser's address.
//
// TensorBoard's hash is `#tab&key=value&…`, and it keeps the keys that begin with `p.<plugin>.`.

const PREFIX = "p.shardscope.";
const page = window.parent;

/** Every value is text, and an empty one is the default. They are the requests' parameters too. */
export const DEFAULT_VIEW = Object.freeze({
  run: "",
  attempt: "", // Empty to follow whichever wrote last.
  latest: "", // Which that was, so that a link still shows it after a resume.
  other: "",
  otherAttempt: "",
  kind: "",
  stat: "",
  relative: "",
  all: "",
  worst: "",
  pattern: "",
  first: "",
  last: "",
  expanded: "", // The open lines, with a line break between two.
  name: "", // The selected line, the row that it shows there, and the step.
  row: "",
  step: "",
  hideHandled: "",
  scalars: "", // The further curves above the picture, each followed by a line break. Empty for the usual ones.
  launch: "", // In a posted alert's link, the id of the launch, from which the run is found.
});

const itemsOfHash = () => page.location.hash.slice(1).split("&").filter(Boolean);

export function readView() {
  const parameters = new URLSearchParams(itemsOfHash().join("&"));
  const view = { ...DEFAULT_VIEW };
  for (const key of Object.keys(view)) view[key] = parameters.get(PREFIX + key) ?? "";
  for (const key of ["attempt", "latest", "otherAttempt", "first", "last", "step"]) {
    if (!/^-?\d{1,15}$/.test(view[key])) view[key] = "";
  }
  return view;
}

/** With `replace`, Back does not stop at the view before. */
export function writeView(view, { replace }) {
  const own = Object.entries(view).filter(([, value]) => value !== "");
  // TensorBoard would read a plus sign as itself.
  const encoded = own.map(([key, value]) => String(new URLSearchParams([[PREFIX + key, value]])).replaceAll("+", "%20"));
  const others = itemsOfHash().filter((item) => !item.startsWith(PREFIX));
  const url = new URL(page.location.href);
  url.hash = [...others, ...encoded].join("&");
  if (url.href === page.location.href) return;
  if (replace) page.history.replaceState(page.history.state, "", url);
  else page.history.pushState(page.history.state, "", url);
}

/** For Back, Forward, and a link that is pasted over this one. */
export function onNavigation(listener) {
  page.addEventListener("popstate", listener);
  window.addEventListener("pagehide", () => page.removeEventListener("popstate", listener));
}

export const openLines = (view) => new Set(view.expanded.split("\n").filter(Boolean));

/** The further curves that are shown above the picture, of those that a run has. */
export function shownScalars(view, run) {
  if (!view.scalars) return run.usualScalars;
  return view.scalars.split("\n").filter((name) => run.scalars.includes(name));
}

export const joinLines = (names) => [...new Set(names)].join("\n");

/** The largest logit and the busiest expert say more than an rms does. */
export function statOf(view) {
  const byKind = { attention_logit: "max", attention_entropy: "mean", expert_load: "max", scalar: "mean" };
  return view.stat || (Object.hasOwn(byKind, view.kind) ? byKind[view.kind] : "rms");
}

/** The parameters that say which runs are meant. */
export function runQuery({ run, attempt, other, otherAttempt }) {
  return { run, attempt, other, otherAttempt };
}

/** Those that decide the picture. The selection is not among them. */
export function pictureQuery(view) {
  const { kind, relative, all, worst, pattern, expanded, first, last } = view;
  return { ...runQuery(view), kind, stat: statOf(view), relative, all, worst, pattern, expanded, first, last };
}
