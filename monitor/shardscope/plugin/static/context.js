// The loss, the learning rate, the gradient norm and any chosen scalars, above the picture and on its step axis.

import { drawSeries, stylesOfRuns, ValueAxis } from "./chart.js";
import { element, format, place, surface, themed } from "./dom.js";

export const STRIP_HEIGHT = 36;

/** One chart, whose steps are where the picture's are. `box` has `left`, `top` and `width`. */
export function drawStrip(context, series, picture, { left, top, width }) {
  const inView = series.map((points) => points.filter(([step]) => step >= picture.firsts[0] && step <= picture.lasts.at(-1)));
  const axis = new ValueAxis(inView, top + 5, top + STRIP_HEIGHT - 5);
  context.fillStyle = themed("panel");
  context.fillRect(left, top + 2, width, STRIP_HEIGHT - 4);
  axis.label(context, left - 6);
  const xOf = (step) => left + picture.shareOf(step) * width;
  inView.forEach((points, run) => drawSeries(context, points, xOf, axis, stylesOfRuns()[run]));
}

export class ContextCharts {
  titles = [];
  curves = {};

  constructor() {
    this.canvas = element("canvas", { role: "img" });
    this.captions = element("div", { class: "captions" });
    this.rule = element("div", { class: "rule", hidden: "" });
    this.node = element("div", { class: "context" }, this.canvas, this.captions, this.rule);
  }

  /** The titles are known before the curves are, so that the picture does not move. */
  reserve(titles) {
    this.titles = titles;
    this.node.hidden = !titles.length;
    place(this.node, { height: titles.length * STRIP_HEIGHT });
    this.canvas.setAttribute("aria-label", `${titles.join(", ")} by step`);
    this.readings = titles.map(() => element("small"));
    this.captions.replaceChildren(...titles.map((title, index) => element("div", {}, title, this.readings[index])));
  }

  draw(picture, left, width) {
    Object.assign(this, { picture, left, width });
    if (!this.titles.length) return;
    const context = surface(this.canvas, left + width, this.titles.length * STRIP_HEIGHT);
    this.titles.forEach((title, index) => {
      drawStrip(context, this.curves[title] ?? [], picture, { left, top: index * STRIP_HEIGHT, width });
    });
  }

  /** Mark a step, and write each curve's nearest value under its title. Null for none. */
  point(step) {
    this.rule.hidden = step == null;
    if (step != null) place(this.rule, { left: this.left + this.picture.shareOf(step) * this.width });
    this.titles.forEach((title, index) => {
      const points = this.curves[title]?.[0] ?? [];
      let reading = "";
      if (step != null && points.length) {
        const [at, value] = points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
        reading = `${format(value, 4)} at ${at}`;
      }
      this.readings[index].textContent = reading;
    });
  }
}
