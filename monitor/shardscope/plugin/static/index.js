// The tab: what the user has chosen, the controls for it, and keeping up with a live run.

import { ask, unpack } from "./api.js";
import { legend, scaleFor } from "./colours.js";
import { alertList, detailsOf } from "./details.js";
import { element, format } from "./dom.js";
import { Heatmap } from "./heatmap.js";

const POLL_MS = 3000;
const AROUND_ALERT = 60; // Measured steps shown on each side of an alert.

export function render() {
  const sheet = element("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) });
  sheet.addEventListener("load", () => new Tab().start());
  document.head.append(sheet);
}

class Tab {
  view = { run: null, other: "", kind: null, stat: "rms", relative: "", all: "", pattern: "" };
  expanded = new Set();
  range = null;
  selected = null;
  turn = 0; // Answers to any but the latest request are dropped.

  start() {
    this.heatmap = new Heatmap({
      select: (name, step) => this.select({ name, step }),
      zoom: (range) => this.zoom(range),
      toggle: (layer) => this.toggle(layer),
      follow: (mark) => this.follow(mark),
    });
    this.buildPage();
    this.followTheme();
    new ResizeObserver(() => this.draw()).observe(this.heatmap.node);
    const poll = async () => {
      if (!document.hidden && innerWidth && !this.heatmap.drag) await this.update({ onlyIfChanged: true });
      setTimeout(poll, POLL_MS);
    };
    this.update().then(() => setTimeout(poll, POLL_MS));
  }

  buildPage() {
    const changed = (key) => (event) => {
      this.view[key] = event.target.value;
      if (key === "run") this.range = null;
      this.update();
    };
    this.controls = {};
    const choice = (key, label) => {
      this.controls[key] = element("select", { id: key, onchange: changed(key) });
      return element("label", {}, label, this.controls[key]);
    };
    this.controls.pattern = element("input", { id: "pattern", type: "search", placeholder: "*.linear_fc2", oninput: changed("pattern") });
    this.reset = element("button", { id: "reset", hidden: "", onclick: () => this.zoom(null) }, "Show all steps");
    this.legend = element("div", { class: "legend" });
    this.message = element("div", { class: "message", role: "alert", hidden: "" });
    this.summary = element("p", { class: "summary" });
    this.alerts = element("section", { "aria-label": "Alerts" });
    this.details = element("section", { id: "details", "aria-label": "Details" });
    document.body.append(
      element(
        "header",
        {},
        choice("run", "Run"),
        choice("other", "Compare with"),
        choice("kind", "Kind"),
        choice("stat", "Statistic"),
        choice("relative", "Colour"),
        choice("all", "Rows"),
        element("label", {}, "Only names like", this.controls.pattern),
        this.reset,
      ),
      element("main", {}, this.message, this.heatmap.node, this.legend),
      element("aside", {}, this.summary, this.alerts, this.details),
    );
    this.offer("relative", [["", "by value"], ["yes", "against own history"]]);
    this.offer("all", [["", "layers"], ["yes", "all"]]);
  }

  followTheme() {
    const page = window.parent.document.body;
    const apply = () => {
      const dark = page.classList.contains("dark-mode");
      if (dark === document.body.classList.contains("dark")) return;
      document.body.classList.toggle("dark", dark);
      this.draw();
      this.showDetails();
    };
    new MutationObserver(apply).observe(page, { attributeFilter: ["class"] });
    apply();
  }

  /** Fill a menu, keeping the choice if it is still there. An unchanged menu may be open. */
  offer(key, options) {
    const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
    if (!pairs.some(([value]) => value === this.view[key])) this.view[key] = pairs[0]?.[0] ?? null;
    const menu = this.controls[key];
    if (menu.offered !== JSON.stringify(pairs)) {
      menu.offered = JSON.stringify(pairs);
      menu.replaceChildren(...pairs.map(([value, label]) => element("option", { value }, label)));
    }
    if (menu.value !== this.view[key]) menu.value = this.view[key];
  }

  get query() {
    return { ...this.view, expanded: [...this.expanded].join("\n"), first: this.range?.[0], last: this.range?.[1] };
  }

  async update({ onlyIfChanged = false } = {}) {
    const turn = onlyIfChanged ? this.turn : ++this.turn;
    const latest = async (route, parameters) => {
      const answer = await ask(route, parameters);
      if (turn !== this.turn) throw new DOMException("superseded", "AbortError");
      return answer;
    };
    if (!onlyIfChanged) document.body.setAttribute("aria-busy", "true");
    try {
      if (onlyIfChanged || !this.view.run) this.runs = (await latest("runs")).runs;
      this.offer("run", this.runs);
      this.offer("other", [["", "nothing"], ...this.runs.filter((run) => run !== this.view.run)]);
      if (!this.runs.length) return this.explainEmptiness();
      const run = await latest("run", this.view);
      if (onlyIfChanged && JSON.stringify(run) === JSON.stringify(this.run)) return;
      this.run = run;
      this.offer("kind", Object.keys(run.kinds));
      this.offer("stat", run.kinds[this.view.kind] ?? []);
      this.controls.relative.disabled = Boolean(this.view.other);
      this.controls.pattern.value = this.view.pattern;
      this.controls.all.value = this.view.all;
      this.reset.hidden = !this.range;
      if (!this.view.other || !onlyIfChanged) this.divergence = null;
      if (!run.count) return this.explainEarlyStop();
      this.show(await latest("heatmap", { ...this.query, columns: this.heatmap.columns }));
      if (this.view.other) {
        this.divergence = await latest("divergence", this.view);
        this.showSide();
        this.draw();
      }
    } catch (error) {
      if (error.name === "AbortError") return;
      this.run = null;
      this.say("This cannot be shown", error.message);
      for (const part of [this.summary, this.alerts, this.details]) part.replaceChildren();
    } finally {
      if (turn === this.turn) document.body.removeAttribute("aria-busy");
    }
  }

  show(picture) {
    this.showSide();
    if (!picture.lines.length) {
      this.details.replaceChildren();
      return this.say("Nothing matches", `No ${this.view.kind} row has such a name in these steps.`);
    }
    for (const key of ["values", "steps", "baselines"]) picture[key] &&= unpack(picture[key]);
    this.picture = picture;
    this.message.hidden = true;
    this.heatmap.node.hidden = this.legend.hidden = false;
    this.draw();
    this.showDetails();
  }

  get marks() {
    const first = this.divergence?.first;
    const values = first && `${first.stat} is ${format(first.a)} against ${format(first.b)}`;
    const divergence = first && { ...first, rule: "first divergence", message: `${first.kind} ${first.name}: ${values}` };
    const marks = [...(divergence ? [divergence] : []), ...this.run.alerts];
    return marks.map((mark) => ({ ...mark, title: `step ${mark.step}: ${mark.message}` }));
  }

  draw() {
    if (!this.picture || !this.run) return;
    const { kind, stat, other } = this.view;
    const scale = scaleFor(this.picture, ["max", "min", "mean"].includes(stat) ? `|${stat}|` : stat);
    this.legend.replaceChildren(...legend(scale));
    const { marks, selected, expanded } = this;
    this.heatmap.draw(this.picture, scale, { marks, selected, expanded, kind, stat: other ? "error" : stat });
  }

  showSide() {
    const { layout, rows, count, first, last, unfinished, alertCount, alerts, damage } = this.run;
    const isListed = alerts.some((alert) => alert.message === unfinished?.message);
    const same = this.divergence && !this.divergence.first;
    this.summary.replaceChildren(
      count ? `${layout}; ${rows.toLocaleString("en")} rows; steps ${first} to ${last}.` : `${layout}.`,
      unfinished ? element("strong", {}, ` Stopped: ${isListed ? `in step ${unfinished.step}` : unfinished.message}.`) : "",
      same ? element("strong", {}, ` The runs are the same, within tolerances that start at ${format(this.divergence.tolerance, 2)}.`) : "",
      damage.length ? element("strong", { class: "damage" }, ` Damaged: ${damage.join("; ")}.`) : "",
    );
    const { marks } = this;
    if (this.alerts.listed === JSON.stringify(marks) && this.alerts.firstChild) return; // Keep the focus.
    this.alerts.listed = JSON.stringify(marks);
    this.alerts.replaceChildren(...alertList(marks, alertCount + marks.length - alerts.length, (mark) => this.follow(mark)));
  }

  async showDetails() {
    const { selected, turn } = this;
    if (!this.picture?.lines.some((line) => line.name === selected?.name)) {
      const hint = "Click a cell for its curves and how it was merged. Drag to zoom. Click a layer's name to expand it.";
      return this.details.replaceChildren(this.picture ? element("p", { class: "hint" }, hint) : "");
    }
    const details = await ask("details", { ...this.query, ...selected }).catch((error) => error);
    if (selected !== this.selected || turn !== this.turn) return;
    if (details instanceof Error) return this.details.replaceChildren(element("p", {}, details.message));
    const { kind, stat, run, other } = this.view;
    const onClose = () => this.select(null);
    this.details.replaceChildren(...detailsOf(details, { name: selected.name, kind, stat, runs: other ? [run, other] : [run], onClose }));
  }

  say(title, ...body) {
    this.picture = null;
    this.message.replaceChildren(element("h1", {}, title), ...body.map((part) => (part instanceof Node ? part : element("p", {}, part))));
    this.message.hidden = false;
    this.heatmap.node.hidden = this.legend.hidden = true;
  }

  explainEarlyStop() {
    this.showSide();
    this.details.replaceChildren();
    this.say("No step was finished", this.run.unfinished.message);
  }

  explainEmptiness() {
    this.say(
      "No runs yet",
      "Add this to the training script, on every rank, with a folder inside TensorBoard's --logdir:",
      element("pre", {}, 'import shardscope\nshardscope.watch(model, optimizer, logdir="runs/gpt")'),
      "The picture appears here by itself after the first step.",
    );
  }

  select(selected) {
    this.selected = selected;
    this.draw();
    this.showDetails();
  }

  zoom(range) {
    if (!range && !this.range) return;
    this.range = range;
    this.update();
  }

  toggle(layer) {
    if (!this.expanded.delete(layer)) this.expanded.add(layer);
    this.update();
  }

  async follow({ kind, name, layer, step }) {
    const { first, last, count, kinds } = this.run;
    if (!count) return;
    step = Math.min(step, last); // An unfinished step has no column.
    const reach = Math.ceil((AROUND_ALERT * (last - first + 1)) / count);
    this.range = count > 2 * AROUND_ALERT ? [step - reach, step + reach] : null;
    if (Object.hasOwn(kinds, kind)) {
      Object.assign(this.view, { kind, pattern: "", all: layer ? "" : "yes" });
      if (layer && layer !== name) this.expanded.add(layer);
      this.selected = { name, step };
    }
    await this.update();
    this.heatmap.reveal();
  }
}
