// What stands around the picture: the lines' labels, and the step axis.

import { clamp, countOf, element, FONT, themed, ticks } from "./dom.js";

export const AXIS_HEIGHT = 20;
export const INDENT = 10;
const LEAST_WIDTH = 170; // The context's captions need that.
const MEASURED_NAMES = 50;

const ruler = document.createElement("canvas").getContext("2d");

/** Below the parts of an open module comes its own output. */
const isOutput = (line) => line.name === line.parents.at(-1);

export const textOf = (line) => (isOutput(line) ? `${line.name} output` : line.name);

/** The pixels that the longest label needs, with its marks. */
export function widthOfLabels(lines) {
  ruler.font = `700 ${FONT}`;
  const roughly = (line) => textOf(line).length * 6 + line.parents.length * INDENT;
  const longest = lines.toSorted((a, b) => roughly(b) - roughly(a)).slice(0, MEASURED_NAMES);
  const widths = longest.map((line) => ruler.measureText(textOf(line)).width + line.parents.length * INDENT);
  return Math.ceil(Math.max(...widths.map((width) => width + 40), LEAST_WIDTH));
}

/** Why a line, or something that it hides, has no value at some steps. Empty if it always has. */
export function whyWithheld(line) {
  if (!line.withheld) return "";
  const { name, reason, count } = line.withheld;
  if (count === 1 && name === line.name) return `Left out: ${reason}`;
  const others = count > 1 ? ` (and ${countOf(count - 1, "more row")})` : "";
  return `${name}${others} is left out: ${reason}`;
}

export function labelOf(line, { isCurrent, onToggle }) {
  const parent = line.parents.at(-1) ?? "";
  const shared = line.name.startsWith(parent) && !isOutput(line) ? parent : "";
  const text = element("bdi", {}, element("span", { class: "shared" }, shared), line.name.slice(shared.length));
  const states = { nested: line.parents.length > 0, current: isCurrent, output: isOutput(line), withheld: line.withheld };
  const classes = ["label", ...Object.keys(states).filter((state) => states[state])];
  const attributes = { class: classes.join(" "), title: [line.name, whyWithheld(line)].join("\n").trim() };
  const toggle = { "aria-expanded": String(line.open), tabindex: -1, onclick: onToggle };
  const label = line.expandable ? element("button", { ...attributes, ...toggle }, text) : element("div", attributes, text);
  label.style.setProperty("--indent", `${line.parents.length * INDENT}px`);
  return label;
}

/** Each stored step takes the same room, so those around an alert stretch a run with `store_every`. */
function isEvenlySpaced({ firsts, columns }) {
  const span = firsts.at(-1) - firsts[0];
  return firsts.every((step, column) => !span || Math.abs((step - firsts[0]) / span - column / (columns - 1)) < 0.1);
}

/** `box` has the `left`, `top` and `width` of the axis. */
export function drawStepAxis(context, picture, { left, top, width }) {
  const { firsts, lasts } = picture;
  const count = width / 110;
  const isEven = isEvenlySpaced(picture);
  const everyFewColumns = firsts.filter((_, column) => column % Math.ceil(firsts.length / count) === 0);
  context.fillStyle = themed("faint");
  context.textAlign = "right";
  context.fillText(isEven ? "step" : "step, unevenly stored", left - 8, top + 15);
  context.textAlign = "center";
  let free = -Infinity;
  for (const tick of isEven ? ticks(firsts[0], lasts.at(-1), count) : everyFewColumns) {
    const step = Math.max(tick, firsts[picture.columnOf(tick)]); // The tick's own may not be stored.
    const x = left + picture.shareOf(step) * width;
    const half = context.measureText(step).width / 2;
    const middle = clamp(x, left + half, left + width - half);
    if (middle - half < free) continue;
    free = middle + half + 8;
    context.fillRect(x - 0.5, top, 1, 4);
    context.fillText(step, middle, top + 15);
  }
}
