// The mouse and the keyboard on the picture.
//
// The keyboard's place is a line's name and a step, so that it survives a zoom and a refresh.

import { clamp, element, place } from "./dom.js";
import { isHeadingLine } from "./picture.js";
import { Tip } from "./tip.js";

const DRAG_PIXELS = 4;

export class Cursor {
  spot = null; // The keyboard's: `name`, `isHeading` and `step`.
  mouse = null; // Its latest event, while it is over the plot and was used last.
  drag = null;
  showsKeyboard = false;

  constructor(heatmap, actions) {
    Object.assign(this, { heatmap, actions, tip: new Tip() });
    this.frame = element("div", { class: "cursor", hidden: "" });
    this.band = element("div", { class: "band", hidden: "" });
    heatmap.plot.append(this.frame, this.band);
    heatmap.node.append(this.tip.node);
    this.listen();
  }

  get picture() {
    return this.heatmap.picture;
  }

  /** The keyboard's cell. If its line has been closed, it is on the one that hides it. */
  get at() {
    const { picture, spot } = this;
    const [firstVisible] = this.heatmap.visibleLines;
    if (!spot) return { line: firstVisible, column: 0 };
    const candidates = [picture.lineNamed(spot.name, spot), picture.lineOfRow(spot.name), firstVisible];
    return { line: candidates.find((line) => line >= 0), column: picture.nearestColumn(spot.step) };
  }

  /** Put the keyboard on a cell, and show it. */
  goTo(name, step, { takeFocus }) {
    this.spot = { name, step, isHeading: false };
    this.heatmap.reveal(this.at.line, { inMiddle: true });
    if (takeFocus) this.heatmap.scroller.focus({ preventScroll: true });
    this.mouse = null;
    this.showsKeyboard = takeFocus && this.hasKeyboard;
    this.draw();
  }

  /** Whether the picture has the focus, and the keyboard has brought it there. */
  get hasKeyboard() {
    return this.heatmap.scroller.matches(":focus-visible");
  }

  toggle(line) {
    this.spot = { name: line.name, isHeading: true, step: this.spot?.step ?? this.picture.firsts[0] };
    this.heatmap.scroller.focus({ preventScroll: true });
    this.actions.toggle(line.name);
  }

  draw() {
    const { heatmap, picture } = this;
    let at = null;
    if (this.mouse) at = this.under(this.mouse);
    else if (this.showsKeyboard) at = this.at;
    const [firstVisible, stopVisible] = heatmap.visibleLines;
    if (at && (at.line < firstVisible - 1 || at.line > stopVisible)) at = null;
    this.frame.hidden = !at;
    if (!at) {
      this.tip.hide();
      const step = heatmap.selected?.step;
      heatmap.context.point(picture.columnOf(step) >= 0 ? step : null);
      return;
    }
    const cell = picture.cell(at.line, at.column);
    place(this.frame, heatmap.boxOf(at.line, at.column));
    this.tip.show(cell, picture, heatmap.stat, this.frame.getBoundingClientRect());
    heatmap.context.point(cell.step);
  }

  under(event) {
    const box = this.heatmap.plot.getBoundingClientRect();
    const index = (share, count) => clamp(Math.floor(share * count), 0, count - 1);
    return {
      line: index((event.clientY - box.top) / box.height, this.picture.lines.length),
      column: index((event.clientX - box.left) / box.width, this.picture.columns),
    };
  }

  listen() {
    const { plot, scroller, context } = this.heatmap;
    const on = (node, type, handler) =>
      node.addEventListener(type, (event) => {
        if (!this.picture) return;
        handler(event);
        this.draw();
      });
    on(plot, "pointerdown", (event) => {
      if (event.button !== 0) return;
      this.drag = event;
      plot.setPointerCapture(event.pointerId);
    });
    on(plot, "pointermove", (event) => {
      this.mouse = event;
      this.showsKeyboard = false;
      if (this.drag && Math.abs(event.clientX - this.drag.clientX) > DRAG_PIXELS) {
        const [from, to] = this.draggedColumns(event);
        const { left, width } = this.heatmap.boxOf(0, from);
        place(this.band, { left, width: (to - from + 1) * width }).hidden = false;
      }
    });
    on(plot, "pointerup", (event) => {
      if (this.drag && this.band.hidden) this.select(this.under(event));
      else if (this.drag) this.zoomTo(...this.draggedColumns(event));
      this.endDrag();
    });
    on(plot, "pointercancel", () => this.endDrag());
    on(plot, "dblclick", () => this.actions.zoom(null));
    on(plot, "pointerleave", () => (this.mouse = null));
    on(scroller, "focus", () => {
      this.showsKeyboard = this.hasKeyboard;
      if (!this.showsKeyboard) return;
      this.mouse = null;
      this.heatmap.reveal(this.at.line);
    });
    on(scroller, "blur", () => (this.showsKeyboard = false));
    on(scroller, "keydown", (event) => this.press(event));
    const redraw = () => this.picture && this.draw();
    scroller.addEventListener("scroll", redraw);
    context.node.addEventListener("pointerleave", redraw);
    context.node.addEventListener("pointermove", (event) => {
      if (this.picture) context.point(this.picture.firsts[this.under(event).column]);
    });
  }

  draggedColumns(event) {
    return [this.under(this.drag).column, this.under(event).column].sort((a, b) => a - b);
  }

  endDrag() {
    this.drag = null;
    this.band.hidden = true;
  }

  moveTo({ line, column }) {
    const cell = this.picture.cell(line, column);
    this.spot = { name: cell.line.name, isHeading: isHeadingLine(cell.line), step: cell.step };
    return cell;
  }

  select(at) {
    const cell = this.moveTo(at);
    if (isHeadingLine(cell.line)) this.toggle(cell.line);
    else this.actions.select(cell);
  }

  zoomTo(from, to) {
    const { firsts, lasts, columns } = this.picture;
    this.actions.zoom([firsts[Math.max(from, 0)], lasts[Math.min(to, columns - 1)]]);
  }

  /** Space on a line that cannot open closes the one that it is in. */
  toggleAround(line) {
    if (line.expandable) this.toggle(line);
    else if (line.parents.length) this.toggle({ name: line.parents.at(-1) });
  }

  press(event) {
    const { lines, columns } = this.picture;
    const { line, column } = this.at;
    const move = (down, right) => {
      const target = { line: clamp(line + down, 0, lines.length - 1), column: clamp(column + right, 0, columns - 1) };
      this.moveTo(target);
      this.heatmap.reveal(target.line);
    };
    const zoomIn = () => {
      this.moveTo({ line, column });
      const reach = Math.ceil(columns / 10);
      this.zoomTo(column - reach, column + reach);
    };
    const stride = event.shiftKey ? 10 : 1;
    const [firstVisible, stopVisible] = this.heatmap.visibleLines;
    const actions = new Map([
      ["ArrowUp", () => move(-stride, 0)],
      ["ArrowDown", () => move(stride, 0)],
      ["ArrowLeft", () => move(0, -stride)],
      ["ArrowRight", () => move(0, stride)],
      ["PageUp", () => move(firstVisible - stopVisible, 0)],
      ["PageDown", () => move(stopVisible - firstVisible, 0)],
      ["Home", () => move(0, -Infinity)],
      ["End", () => move(0, Infinity)],
      ["Enter", () => this.select({ line, column })],
      [" ", () => this.toggleAround(lines[line])],
      ["+", zoomIn],
      ["=", zoomIn],
      ["-", () => this.actions.zoom(null)],
    ]);
    if (!actions.has(event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    this.mouse = null;
    this.showsKeyboard = true;
    actions.get(event.key)();
  }
}
