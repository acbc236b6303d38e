// Colour scales. Each reads by lightness or along blue to orange, so none needs red against green.

import { element, format, themed } from "./dom.js";

const VIRIDIS = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#fde725"];
const NAN = "#ff3dd5";

const rgb = (hex) => [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));

function ramp(stops) {
  const colours = stops.map(rgb);
  return Array.from({ length: 256 }, (_, index) => {
    const place = (index / 255) * (colours.length - 1);
    const low = Math.min(Math.floor(place), colours.length - 2);
    return colours[low].map((part, i) => Math.round(part + (place - low) * (colours[low + 1][i] - part)));
  });
}

/** How a picture's cells are coloured: `score` is a logarithm, mapped from `low` to `high`. */
export function scaleFor(picture, title) {
  const { values, steps, baselines, tolerance } = picture;
  const columns = picture.firsts.length;
  const score = (cell) => Math.log10(Math.abs(values[cell]) / (baselines ? baselines[Math.floor(cell / columns)] : 1));
  const scores = values.map((_, cell) => (steps[cell] < 0 ? NaN : score(cell))).filter(Number.isFinite);
  const highest = scores.reduce((a, b) => Math.max(a, b), -Infinity);
  const palette = (name) => themed(name).split(/,\s*/);
  let scale;
  if (tolerance != null) {
    const middle = Math.log10(tolerance);
    const marks = ["", `tolerance ${format(tolerance, 2)}`, format(tolerance * 1000, 2)];
    scale = { low: middle - 3, high: middle + 3, stops: palette("error"), marks, title: "relative error" };
  } else if (baselines) {
    const lowest = scores.reduce((a, b) => Math.min(a, b), Infinity);
    const reach = Math.min(Math.max(highest, -lowest, Math.log10(2)), 1);
    const marks = [`÷${format(10 ** reach, 2)}`, "usual", `×${format(10 ** reach, 2)}`];
    scale = { low: -reach, high: reach, stops: palette("relative"), marks, title: `${title} ÷ the row's median` };
  } else {
    // A few values near zero should not use up the scale; a single high one must stay visible.
    const sample = scores.filter((_, index) => index % Math.ceil(scores.length / 5000) === 0).sort();
    const low = sample.length ? sample[Math.floor(sample.length / 100)] : 0;
    const high = Math.max(highest, low + 0.05);
    const marks = [low, (low + high) / 2, high].map((mark) => format(10 ** mark, 3));
    scale = { low, high, stops: VIRIDIS, marks, title: `${title}, log scale` };
  }
  const [colours, nan, infinite] = [ramp(scale.stops), rgb(NAN), rgb(themed("infinite"))];
  scale.colour = (cell) => {
    if (steps[cell] < 0) return null;
    if (!Number.isFinite(values[cell])) return Number.isNaN(values[cell]) ? nan : infinite;
    const share = (score(cell) - scale.low) / (scale.high - scale.low);
    return colours[Math.round(255 * (Number.isNaN(share) ? 0.5 : Math.min(Math.max(share, 0), 1)))];
  };
  return scale;
}

export function legend(scale) {
  const painted = (name, background) => {
    const node = element("span", { class: name });
    node.style.background = background;
    return node;
  };
  const key = (label, background) => element("span", { class: "key" }, painted("swatch", background), label);
  const marks = element("span", { class: "marks" }, ...scale.marks.map((mark) => element("span", {}, mark)));
  return [
    element("span", {}, scale.title),
    element("span", { class: "ramp" }, painted("bar", `linear-gradient(to right, ${scale.stops})`), marks),
    key("NaN", NAN),
    key("infinite", "var(--infinite)"),
    key("no value", "var(--absent)"),
  ];
}
