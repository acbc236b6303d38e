// The picture: lines against steps, with hovering, selecting, zooming and keyboard access.

import { element, format, surface, themed, ticks } from "./dom.js";

const TOP = 26; // Room for the alert markers.
const AXIS = 22;
const LABEL_HEIGHT = 13;

export class Heatmap {
  /** `actions` has select(name, step), zoom(range or null), toggle(layer) and follow(mark). */
  constructor(actions) {
    this.actions = actions;
    this.labels = element("div", { class: "labels" });
    this.canvas = element("canvas", {
      tabindex: 0,
      role: "application",
      "aria-label": "Heatmap. Arrow keys move, Enter opens, Space expands a layer, + and - zoom.",
    });
    this.axis = element("canvas", { class: "axis" });
    this.overlay = element("div", { class: "overlay" });
    this.cursor = element("div", { class: "cursor", hidden: "" });
    this.band = element("div", { class: "band", hidden: "" });
    this.tip = element("div", { class: "tip", role: "status", hidden: "" });
    this.plot = element("div", { class: "plot" }, this.canvas, this.axis, this.overlay, this.cursor, this.band);
    this.node = element("div", { class: "heatmap" }, this.labels, this.plot, this.tip);
    this.listen();
  }

  /** How many columns to ask for: each gets three pixels or more, so that one step shows. */
  get columns() {
    return Math.max(Math.floor((this.node.clientWidth - 220) / 3), 40);
  }

  draw(picture, scale, { marks, selected, expanded, kind, stat }) {
    Object.assign(this, { picture, kind, stat });
    const [count, columns] = [picture.lines.length, picture.firsts.length];
    const room = this.node.clientHeight - TOP - AXIS - 2;
    const least = picture.lines.some((line) => line.nested) && count < 400 ? LABEL_HEIGHT : 3;
    this.rowHeight = Math.min(Math.max(Math.floor(room / count), least), 44);
    this.drawLabels(expanded, selected);
    this.width = this.plot.clientWidth;

    const image = new ImageData(columns, count);
    for (let cell = 0; cell < columns * count; cell++) {
      const colour = scale.colour(cell);
      if (!colour) continue;
      for (let part = 0; part < 3; part++) image.data[4 * cell + part] = colour[part];
      image.data[4 * cell + 3] = 255;
    }
    const cells = element("canvas", { width: columns, height: count });
    cells.getContext("2d").putImageData(image, 0, 0);
    const context = surface(this.canvas, this.width, count * this.rowHeight);
    context.imageSmoothingEnabled = false;
    context.drawImage(cells, 0, 0, this.width, count * this.rowHeight);
    this.drawAxis();

    this.overlay.replaceChildren(...marks.flatMap((mark) => this.marker(mark)));
    const row = picture.lines.findIndex((line) => line.name === selected?.name);
    const column = this.columnOf(selected?.step);
    if (row >= 0 && column >= 0) {
      this.overlay.append(this.frame(element("div", { class: "selected" }), row, column));
      this.at ??= { row, column };
    }
    if (this.at) this.at = { row: Math.min(this.at.row, count - 1), column: Math.min(this.at.column, columns - 1) };
    if (!this.tip.hidden) this.point(this.at);
  }

  reveal() {
    this.overlay.querySelector(".selected")?.scrollIntoView({ block: "nearest" });
  }

  drawLabels(expanded, selected) {
    const every = Math.ceil(LABEL_HEIGHT / this.rowHeight);
    const labels = this.picture.lines.flatMap((line, row) => {
      if (row % every) return [];
      const open = expanded.has(line.name);
      const text = element("bdi", {}, line.name);
      const attributes = { class: `label${line.nested ? " nested" : ""}${line.name === selected?.name ? " current" : ""}`, title: line.name };
      const toggle = { "aria-expanded": String(open), tabindex: -1, onclick: () => this.actions.toggle(line.name) };
      const label = line.expandable ? element("button", { ...attributes, ...toggle }, text) : element("div", attributes, text);
      label.style.height = `${this.rowHeight * every}px`;
      label.style.lineHeight = `${Math.max(this.rowHeight, LABEL_HEIGHT)}px`;
      return [label];
    });
    this.labels.replaceChildren(...labels);
    this.labels.style.marginTop = `${TOP - Math.max(LABEL_HEIGHT - this.rowHeight, 0) / 2}px`;
  }

  drawAxis() {
    const { firsts, lasts } = this.picture;
    const context = surface(this.axis, this.width, AXIS);
    context.fillStyle = themed("faint");
    context.textAlign = "center";
    let previous = -1;
    for (const step of ticks(firsts[0], lasts.at(-1), this.width / 110)) {
      const column = this.columnOf(step);
      if (column === previous) continue;
      previous = column;
      const label = firsts[column] > step ? firsts[column] : step;
      const x = ((column + 0.5) * this.width) / firsts.length;
      const half = context.measureText(label).width / 2;
      context.fillRect(x, 0, 1, 4);
      context.fillText(label, Math.min(Math.max(x, half), this.width - half), 16);
    }
  }

  /** A flag above the picture, and a ring on the line that holds the tensor, if one is shown. */
  marker(mark) {
    const column = this.columnOf(mark.step);
    if (column < 0) return [];
    const left = `${((column + 0.5) * this.width) / this.picture.firsts.length}px`;
    const attributes = { class: `flag${mark.handled ? " handled" : ""}`, title: mark.title, "aria-label": mark.title };
    const flag = element("button", { ...attributes, tabindex: -1, onclick: () => this.actions.follow(mark) }, "▼");
    flag.style.left = left;
    const named = (name) => this.picture.lines.findIndex((line) => line.name === name);
    const row = named(mark.name) >= 0 ? named(mark.name) : named(mark.layer);
    if (row < 0 || mark.kind !== this.kind) return [flag];
    const ring = element("div", { class: "ring" });
    Object.assign(ring.style, { left, top: `${TOP + (row + 0.5) * this.rowHeight}px` });
    return [flag, ring];
  }

  columnOf(step) {
    const { firsts, lasts } = this.picture;
    return step >= firsts[0] ? lasts.findIndex((last) => last >= step) : -1;
  }

  frame(node, row, column, span = 1) {
    const width = this.width / this.picture.firsts.length;
    const [top, height] = row == null ? [0, this.picture.lines.length] : [row, 1];
    const box = { left: column * width, width: span * width, top: TOP + top * this.rowHeight, height: height * this.rowHeight };
    for (const [side, pixels] of Object.entries(box)) node.style[side] = `${pixels}px`;
    node.hidden = false;
    return node;
  }

  cell({ row, column }) {
    const { lines, firsts, lasts, values, steps, baselines } = this.picture;
    const index = row * firsts.length + column;
    const present = steps[index] >= 0;
    return {
      name: lines[row].name,
      step: present ? steps[index] : firsts[column],
      value: present ? values[index] : null,
      ratio: present && baselines ? Math.abs(values[index]) / baselines[row] : null,
      span: lasts[column] > firsts[column] ? `the extreme of steps ${firsts[column]} to ${lasts[column]}` : null,
    };
  }

  point(at) {
    this.at = at;
    const { name, step, value, ratio, span } = this.cell(at);
    const usual = Number.isFinite(ratio) ? ` (×${format(ratio, 3)} the usual)` : "";
    this.tip.replaceChildren(
      element("strong", {}, name),
      element("div", {}, `step ${step}: ${this.stat} ${format(value)}${usual}`),
      element("small", {}, span ?? ""),
    );
    this.tip.hidden = false;
    const box = this.frame(this.cursor, at.row, at.column).getBoundingClientRect();
    const [width, height] = [this.tip.offsetWidth, this.tip.offsetHeight];
    this.tip.style.left = `${box.right + width + 20 > innerWidth ? box.left - width - 12 : box.right + 12}px`;
    this.tip.style.top = `${Math.min(box.bottom + 8, innerHeight - height - 4)}px`;
  }

  under(event) {
    const box = this.canvas.getBoundingClientRect();
    const index = (share, count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
    return {
      row: index((event.clientY - box.top) / box.height, this.picture.lines.length),
      column: index((event.clientX - box.left) / box.width, this.picture.firsts.length),
    };
  }

  listen() {
    const on = (type, handler) => this.canvas.addEventListener(type, (event) => this.picture && handler(event));
    const hide = () => (this.tip.hidden = this.cursor.hidden = true);
    const dragged = (event) => [this.drag.column, this.under(event).column].sort((a, b) => a - b);
    on("pointerdown", (event) => {
      if (event.button !== 0) return;
      this.drag = { ...this.under(event), x: event.clientX };
      this.canvas.setPointerCapture(event.pointerId);
    });
    on("pointermove", (event) => {
      this.point(this.under(event));
      if (this.drag && Math.abs(event.clientX - this.drag.x) > 4) {
        const [from, to] = dragged(event);
        this.frame(this.band, null, from, to - from + 1);
      }
    });
    on("pointerup", (event) => {
      if (!this.drag) return;
      if (this.band.hidden) this.open(this.under(event));
      else this.zoomTo(...dragged(event));
      this.drag = null;
      this.band.hidden = true;
    });
    on("dblclick", () => this.actions.zoom(null));
    on("pointerleave", hide);
    on("blur", hide);
    on("keydown", (event) => this.key(event));
  }

  open(at) {
    const { name, step } = this.cell(at);
    this.actions.select(name, step);
  }

  zoomTo(from, to) {
    const { firsts, lasts } = this.picture;
    this.actions.zoom([firsts[Math.max(from, 0)], lasts[Math.min(to, lasts.length - 1)]]);
  }

  key(event) {
    const { lines, firsts } = this.picture;
    const { row, column } = (this.at ??= { row: 0, column: 0 });
    const stride = event.shiftKey ? 10 : 1;
    const move = (down, right) => {
      const within = (value, count) => Math.min(Math.max(value, 0), count - 1);
      this.point({ row: within(row + down, lines.length), column: within(column + right, firsts.length) });
      this.cursor.scrollIntoView({ block: "nearest" });
    };
    const reach = Math.ceil(firsts.length / 10);
    const action = {
      ArrowUp: () => move(-stride, 0),
      ArrowDown: () => move(stride, 0),
      ArrowLeft: () => move(0, -stride),
      ArrowRight: () => move(0, stride),
      Home: () => move(0, -Infinity),
      End: () => move(0, Infinity),
      Enter: () => this.open(this.at),
      " ": () => lines[row].layer && this.actions.toggle(lines[row].layer),
      "+": () => this.zoomTo(column - reach, column + reach),
      "-": () => this.actions.zoom(null),
    }[event.key];
    if (action && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      action();
    }
  }
}
