// The figure: the context, the alerts' flags, lines against steps, and the step axis.
//
// Only the lines scroll. Of thousands, those around the window are on the page.

import { AXIS_HEIGHT, drawStepAxis, labelOf, whyWithheld, widthOfLabels } from "./axes.js";
import { ContextCharts } from "./context.js";
import { Cursor } from "./cursor.js";
import { clamp, element, place, refill, surface } from "./dom.js";

export const LEAST_LINE_HEIGHT = 15;
const MOST_LINE_HEIGHT = 30;
const LINES_ON_PAGE = 400;

export class Heatmap {
  /** `actions` has select(cell), zoom(range or null), toggle(name) and follow(alert). */
  constructor(actions) {
    this.actions = actions;
    this.context = new ContextCharts();
    this.flags = element("div", { class: "flags" });
    this.labels = element("div", { class: "labels" });
    this.canvas = element("canvas");
    this.overlay = element("div", { class: "overlay" });
    this.plot = element("div", { class: "plot" }, this.canvas, this.overlay);
    const help = "Heatmap. Arrow keys move, Enter selects, Space opens a line, + and - zoom.";
    const sheet = element("div", { class: "sheet" }, this.labels, this.plot);
    this.scroller = element("div", { class: "scroller", tabindex: 0, role: "application", "aria-label": help }, sheet);
    this.axis = element("canvas", { class: "axis" });
    this.node = element("div", { class: "heatmap" }, this.context.node, this.flags, this.scroller, this.axis);
    this.cursor = new Cursor(this, actions);
    this.scroller.addEventListener("scroll", () => this.fillPageIfNeeded());
  }

  /** `selected` has a line's name and a step, and `marks` are alerts. */
  draw(picture, scale, { kind, stat, marks, selected }) {
    Object.assign(this, { picture, scale, kind, stat, marks, selected });
    const room = this.node.clientHeight - this.context.node.offsetHeight - this.flags.offsetHeight - AXIS_HEIGHT - 4;
    this.lineHeight = clamp(Math.floor(room / picture.lines.length), LEAST_LINE_HEIGHT, MOST_LINE_HEIGHT);
    this.left = Math.min(widthOfLabels(picture.lines), Math.floor(0.45 * this.node.clientWidth));
    this.node.style.setProperty("--labels", `${this.left}px`);
    this.node.style.setProperty("--line-height", `${this.lineHeight}px`);
    place(this.plot, { height: picture.lines.length * this.lineHeight });
    this.width = this.plot.clientWidth;

    this.fillPage();
    this.drawFlags();
    const axis = surface(this.axis, this.left + this.width, AXIS_HEIGHT);
    drawStepAxis(axis, picture, { left: this.left, top: 0, width: this.width });
    this.drawContext();
  }

  drawContext() {
    this.context.draw(this.picture, this.left, this.width);
    this.cursor.draw();
  }

  /** The lines that are in the window, as `[first, stop]`. */
  get visibleLines() {
    const { scrollTop, clientHeight } = this.scroller;
    const stop = Math.ceil((scrollTop + clientHeight) / this.lineHeight);
    return [Math.floor(scrollTop / this.lineHeight), Math.min(stop, this.picture.lines.length)];
  }

  /** At most so many lines, with those in the window in their middle, as `[first, stop]`. */
  linesAround(count) {
    const [first, stop] = this.visibleLines;
    const total = this.picture.lines.length;
    const start = clamp(Math.floor((first + stop - count) / 2), 0, Math.max(total - count, 0));
    return [start, Math.min(start + count, total)];
  }

  fillPageIfNeeded() {
    if (!this.picture) return;
    const [first, stop] = this.visibleLines;
    if (first < this.onPage[0] || stop > this.onPage[1]) this.fillPage();
  }

  fillPage() {
    const { picture, selected, lineHeight } = this;
    const [first, stop] = (this.onPage = this.linesAround(LINES_ON_PAGE));
    this.scale.paint(this.canvas, first, stop - first);
    place(this.canvas, { top: first * lineHeight, height: (stop - first) * lineHeight });
    place(this.labels, { top: first * lineHeight });

    const current = selected ? picture.lineNamed(selected.name) : -1;
    const column = selected ? picture.columnOf(selected.step) : -1;
    const [labels, overlays] = [[], this.rings(current, column)];
    for (let index = first; index < stop; index++) {
      const line = picture.lines[index];
      labels.push(labelOf(line, { isCurrent: index === current, onToggle: () => this.cursor.toggle(line) }));
      if (line.withheld && !picture.hasValues(index)) {
        overlays.push(place(element("div", { class: "reason" }, whyWithheld(line)), { top: index * lineHeight }));
      }
    }
    if (current >= 0 && column >= 0) overlays.push(place(element("div", { class: "selected" }), this.boxOf(current, column)));
    refill(this.labels, ...labels);
    this.overlay.replaceChildren(...overlays);
  }

  /** One for each column that has alerts. It leads to the first of them, which is the gravest. */
  drawFlags() {
    const flags = new Map();
    for (const mark of this.marks) {
      const column = this.picture.columnOf(mark.step);
      if (column < 0 || flags.has(column)) continue;
      const title = `step ${mark.step}: ${mark.message}`;
      const attributes = { class: mark.handled ? "flag handled" : "flag", title, "aria-label": title, tabindex: -1 };
      const flag = element("button", { ...attributes, onclick: () => this.actions.follow(mark) });
      flags.set(column, place(flag, { left: this.left + this.middleOf(column) }));
    }
    this.flags.replaceChildren(...[...flags.values()].reverse()); // The gravest lie on top.
  }

  /** On the lines that show or hide the tensors which alerts name, but not on the selected cell. */
  rings(selectedLine, selectedColumn) {
    const cells = alertCells(this.picture, this.marks, this.kind);
    return cells.filter(({ line, column }) => line !== selectedLine || column !== selectedColumn).map(({ line, column }) =>
      place(element("div", { class: "ring" }), { left: this.middleOf(column), top: (line + 0.5) * this.lineHeight }),
    );
  }

  middleOf(column) {
    return ((column + 0.5) * this.width) / this.picture.columns;
  }

  /** Within the plot. */
  boxOf(line, column) {
    const width = this.width / this.picture.columns;
    return { left: column * width, width, top: line * this.lineHeight, height: this.lineHeight };
  }

  /** Scroll a line into the window: by as little as it takes, or else to the middle. */
  reveal(line, { inMiddle = false } = {}) {
    const { scroller, lineHeight } = this;
    const top = line * lineHeight;
    const nearest = clamp(scroller.scrollTop, top + 2 * lineHeight - scroller.clientHeight, top - lineHeight);
    if (nearest === scroller.scrollTop) return;
    scroller.scrollTop = inMiddle ? top - (scroller.clientHeight - lineHeight) / 2 : nearest;
    this.fillPageIfNeeded();
  }
}

/** The lines and columns of the alerts of a kind. A handled one gets none. */
export function alertCells(picture, marks, kind) {
  const [lines, cells] = [new Map(), []];
  for (const mark of marks) {
    if (mark.kind !== kind || mark.handled) continue;
    if (!lines.has(mark.name)) lines.set(mark.name, picture.lineOfRow(mark.name));
    const cell = { line: lines.get(mark.name), column: picture.columnOf(mark.step) };
    if (cell.line >= 0 && cell.column >= 0) cells.push(cell);
  }
  return cells;
}
