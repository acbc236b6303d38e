// The parts of the page, and which of them are shown.

import { legend, Scale } from "./colours.js";
import { Controls } from "./controls.js";
import { element, refill } from "./dom.js";
import { Heatmap } from "./heatmap.js";
import { Panel } from "./panel.js";

const PIXELS_PER_COLUMN = 3; // So that one step shows.
const USUAL_LABELS = 200;

export class Page {
  constructor(actions) {
    this.controls = new Controls(actions);
    this.heatmap = new Heatmap(actions);
    this.panel = new Panel(actions);
    this.notice = element("p", { class: "notice", role: "status", hidden: "" });
    this.message = element("div", { class: "message", role: "alert", hidden: "" });
    this.legend = element("div", { class: "legend" });
    this.footer = element("footer", { hidden: "" }, this.legend, this.controls.buttons);
    this.main = element("main", {}, this.notice, this.message, this.heatmap.node, this.footer);
    document.body.append(this.controls.header, this.main, this.panel.node);
  }

  /** How many to ask for. */
  get columns() {
    return Math.max(Math.floor((this.main.clientWidth - USUAL_LABELS) / PIXELS_PER_COLUMN), 40);
  }

  /** The picture is dimmed until it is drawn again, which is before all else has come. */
  setBusy(isBusy) {
    if (isBusy) document.body.setAttribute("aria-busy", "true");
    else document.body.removeAttribute("aria-busy");
    this.heatmap.node.classList.toggle("outdated", isBusy);
  }

  /** A line above the picture. An empty text takes it away. */
  notify(text) {
    this.notice.textContent = text;
    this.notice.hidden = !text;
  }

  addNotice(text) {
    this.notify(`${this.notice.textContent} ${text}`.trim());
  }

  hasNotice(text) {
    return this.notice.textContent.includes(text);
  }

  removeNotice(text) {
    this.notify(this.notice.textContent.replace(text, "").trim());
  }

  /** Scroll to a cell and put the keyboard there, if there is a picture. */
  goTo(name, step, options) {
    if (this.heatmap.picture) this.heatmap.cursor.goTo(name, step, options);
  }

  /** In place of the picture. */
  say(title, ...body) {
    const paragraphs = body.map((part) => (part instanceof Node ? part : element("p", {}, part)));
    refill(this.message, element("h1", {}, title), ...paragraphs);
    this.message.hidden = false;
    this.heatmap.node.hidden = this.footer.hidden = true;
    this.heatmap.picture = null;
    this.panel.details.replaceChildren();
  }

  /** `options` are those of `Heatmap.draw`. */
  draw(picture, options) {
    this.message.hidden = true;
    this.heatmap.node.hidden = this.footer.hidden = false;
    this.heatmap.node.classList.remove("outdated");
    const scale = new Scale(picture, options.stat);
    this.legend.replaceChildren(...legend(scale));
    this.heatmap.draw(picture, scale, options);
  }

  /** Follow TensorBoard's theme, and call `onChange` when that changes. */
  followTheme(onChange) {
    const outer = window.parent.document.body;
    const apply = () => {
      const isDark = outer.classList.contains("dark-mode");
      if (isDark === document.body.classList.contains("dark")) return;
      document.body.classList.toggle("dark", isDark);
      onChange();
    };
    new MutationObserver(apply).observe(outer, { attributeFilter: ["class"] });
    document.body.classList.toggle("dark", outer.classList.contains("dark-mode"));
  }
}

export function howToBegin(hasOtherFolders) {
  const others = hasOtherFolders ? "The folders here are another tool's. " : "";
  return [
    `${others}Add this to the training script, on every rank, with a folder inside TensorBoard's --logdir:`,
    element("pre", {}, 'import shardscope\nshardscope.watch(model, optimizer, logdir="runs/gpt")'),
    "The picture appears here by itself after the first step.",
  ];
}
