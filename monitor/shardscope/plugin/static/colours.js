// Colour scales. Each reads by lightness or along blue to orange, so none needs red against green.

import { clamp, element, format, themed } from "./dom.js";
import { isHeadingLine } from "./picture.js";

const VIRIDIS = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#fde725"];
const SIGNED = ["max", "min", "mean"];
const SHADES = 256;
const SAMPLED_CELLS = 5000;

const rgb = (hex) => [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));
const palette = (name) => themed(name).split(/,\s*/);

function ramp(stops, count = SHADES) {
  const colours = stops.map(rgb);
  return Array.from({ length: count }, (_, index) => {
    const place = (index / (count - 1)) * (colours.length - 1);
    const low = Math.min(Math.floor(place), colours.length - 2);
    return colours[low].map((part, i) => Math.round(part + (place - low) * (colours[low + 1][i] - part)));
  });
}

/** How a picture's cells are coloured. Each has a score, which is a logarithm. */
export class Scale {
  constructor(picture, stat) {
    this.picture = picture;
    this.scores = scoresOf(picture);
    const finite = this.scores.filter(Number.isFinite);
    let title = SIGNED.includes(stat) ? `|${stat}|` : stat;
    const member = picture.lines.find((line) => line.member)?.member;
    if (member && member.title !== stat) title += `, or ${member.noun === "head" ? "a head" : "an expert"}'s ${member.title}`;
    if (picture.tolerances) Object.assign(this, ofErrors());
    else if (picture.baselines) Object.assign(this, ofHistory(finite, title));
    else Object.assign(this, ofValues(finite, title));
    this.keys = [
      [picture.tolerances ? "equal" : "zero", this.zero],
      ["NaN", themed("nan")],
      ["infinite", themed("infinite")],
      ["no value", themed("absent")],
    ];
  }

  /** The shades as CSS colours, from the lowest. */
  get stops() {
    return this.shades.map((shade) => `rgb(${shade.join(" ")})`);
  }

  /** Draws some of the lines, with one pixel for each cell. */
  paint(canvas, firstLine, lineCount) {
    const { lines, columns, values, steps } = this.picture;
    const [zero, nan, infinite, absent] = this.keys.map(([, colour]) => rgb(colour));
    const heading = rgb(themed("paper"));
    const colourOf = (cell) => {
      const value = values[cell];
      if (steps[cell] < 0) return isHeadingLine(lines[Math.floor(cell / columns)]) ? heading : absent;
      if (Number.isNaN(value)) return nan;
      if (!Number.isFinite(value)) return infinite;
      if (value === 0) return zero;
      const share = (this.scores[cell] - this.low) / (this.high - this.low);
      return this.shades[Number.isNaN(share) ? SHADES / 2 : clamp(Math.ceil(share * SHADES) - 1, 0, SHADES - 1)];
    };
    const image = new ImageData(columns, lineCount);
    image.data.fill(255);
    for (let pixel = 0; pixel < columns * lineCount; pixel++) {
      image.data.set(colourOf(firstLine * columns + pixel), 4 * pixel);
    }
    Object.assign(canvas, { width: columns, height: lineCount });
    canvas.getContext("2d").putImageData(image, 0, 0);
  }
}

function scoresOf(picture) {
  const { values, steps, columns, tolerances, baselines } = picture;
  return values.map((value, cell) => {
    if (steps[cell] < 0) return NaN;
    let unit = 1;
    if (tolerances) unit = tolerances[cell];
    else if (baselines) unit = picture.baselineOf(Math.floor(cell / columns), cell % columns);
    return Math.log10(Math.abs(value) / unit);
  });
}

/** It jumps at the tolerance, so that no error within it looks like a difference. */
function ofErrors() {
  const shades = [...ramp(palette("within"), SHADES / 2), ...ramp(palette("beyond"), SHADES / 2)];
  const marks = ["÷1000", "its tolerance", "×1000"];
  return { low: -3, high: 3, shades, zero: themed("equal"), marks, title: "relative error" };
}

function ofHistory(scores, title) {
  const furthest = scores.reduce((most, score) => Math.max(most, Math.abs(score)), 0);
  const reach = clamp(furthest, Math.log10(2), 1);
  const marks = [`÷${format(10 ** reach, 2)}`, "usual", `×${format(10 ** reach, 2)}`];
  return { low: -reach, high: reach, shades: ramp(palette("relative")), zero: themed("relative-zero"), marks, title: `${title} ÷ its median` };
}

/** A few values near zero should not use up the scale; a single high one must stay visible. */
function ofValues(scores, title) {
  const stride = Math.ceil(scores.length / SAMPLED_CELLS);
  const sample = scores.filter((_, index) => index % stride === 0).sort();
  let low = sample.length ? sample[Math.floor(sample.length / 100)] : 0;
  let high = scores.reduce((most, score) => Math.max(most, score), low);
  if (high - low < 0.05) [low, high] = [low - 0.025, high + 0.025];
  const marks = [low, (low + high) / 2, high].map((mark) => (scores.length ? format(10 ** mark, 3) : ""));
  if (scores.some((score) => score < low)) marks[0] = `≤ ${marks[0]}`;
  return { low, high, shades: ramp(VIRIDIS), zero: themed("zero"), marks, title: `${title}, log scale` };
}

export function legend(scale) {
  const painted = (name, background) => {
    const node = element("span", { class: name });
    node.style.background = background;
    return node;
  };
  const marks = element("span", { class: "marks" }, ...scale.marks.map((mark) => element("span", {}, mark)));
  return [
    element("span", {}, scale.title),
    element("span", { class: "ramp" }, painted("bar", `linear-gradient(to right, ${scale.stops})`), marks),
    ...scale.keys.map(([label, colour]) => element("span", { class: "key" }, painted("swatch", colour), label)),
  ];
}
