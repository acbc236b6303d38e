// The tab: it turns what the user does into a new view, or into a file.

import { joinLines, onNavigation, openLines, pictureQuery, readView, runQuery, shownScalars, statOf } from "./address.js";
import { ask } from "./api.js";
import { ALL_STEPS, NO_SELECTION } from "./corrections.js";
import { Page } from "./page.js";
import { download, pictureOf } from "./save.js";
import { Updater } from "./updater.js";

const WITH_MEMBERS = ["attention_logit", "expert_load", "expert_output"]; // Their alerts name a head or an expert.
const AROUND_ALERT = 60; // Stored steps shown on each side of an alert.

export class Tab {
  isTyping = false; // Whether the latest change was to the filter.

  constructor() {
    this.page = new Page({
      choose: (key, value) => this.choose(key, value),
      select: (cell) => this.change({ name: cell.line.name, row: cell.row ?? "", step: String(cell.step) }),
      deselect: () => this.deselect(),
      zoom: (range) => this.change(range ? { first: String(range[0]), last: String(range[1]) } : ALL_STEPS),
      toggle: (name) => this.toggle(name),
      toggleScalar: (name) => this.toggleScalar(name),
      hideHandled: (isHidden) => this.change({ hideHandled: isHidden ? "yes" : "" }),
      follow: (alert) => this.follow(alert).catch(this.report),
      showExperts: (router) => this.showExperts(router).catch(this.report),
      savePicture: () => this.savePicture().catch(this.report),
      saveNumbers: () => this.saveNumbers().catch(this.report),
    });
    this.updater = new Updater(this.page, readView(), (alert) => this.follow(alert).catch(this.report));
  }

  start() {
    onNavigation(() => {
      this.isTyping = false;
      this.updater.restore(readView());
    });
    this.updater.start();
  }

  get view() {
    return this.updater.view;
  }

  report = (error) => this.page.notify(error.message);

  change(changes) {
    const isTyping = Object.keys(changes).join() === "pattern";
    const replace = isTyping && this.isTyping; // So that Back undoes a whole word.
    this.isTyping = isTyping;
    return this.updater.change(changes, { replace });
  }

  choose(key, value) {
    const { run, other } = this.view;
    const changes = { [key]: value };
    if (key === "run") Object.assign(changes, ALL_STEPS, { attempt: "", latest: "", launch: "" });
    if (key === "run" && (other === value || other === run)) changes.other = "";
    if (key === "attempt") changes.latest = "";
    if ("other" in changes || (key === "attempt" && other === run)) changes.otherAttempt = "";
    this.change(changes);
  }

  /** The button that closes the details goes with them, so the focus returns to their cell. */
  deselect() {
    this.page.goTo(this.view.name, Number(this.view.step), { takeFocus: true });
    return this.change(NO_SELECTION);
  }

  toggle(name) {
    const open = openLines(this.view);
    if (!open.delete(name)) open.add(name);
    this.change({ expanded: joinLines(open) });
  }

  toggleScalar(name) {
    const shown = new Set(shownScalars(this.view, this.updater.run));
    if (!shown.delete(name)) shown.add(name);
    this.change({ scalars: `${[...shown].join("\n")}\n` });
  }

  /** Zoom in on an alert's step, and open the lines down to its tensor. */
  async follow(alert) {
    const { first, last, count, kinds } = this.updater.run;
    const { panel } = this.page;
    const which = { step: alert.step, rule: alert.rule, kind: alert.kind, name: alert.name };
    panel.markFollowed(alert, alert.hasDetails ? (await ask("alert", { ...runQuery(this.view), ...which })).lines : []);
    if (!count) return this.updater.update();
    const step = Math.min(alert.step, last); // An unfinished step has no column.
    const changes = { ...ALL_STEPS };
    if (count > 2 * AROUND_ALERT) {
      const reach = Math.ceil((AROUND_ALERT * (last - first + 1)) / count);
      Object.assign(changes, { first: String(step - reach), last: String(step + reach) });
    }
    if (Object.hasOwn(kinds, alert.kind)) Object.assign(changes, await this.changesToShow(alert.kind, alert.name, step));
    else Object.assign(changes, NO_SELECTION);
    await this.change(changes);
    panel.scrollToFollowed();
    if (this.view.other && this.page.heatmap.picture?.columnOf(step) < 0) {
      this.page.notify(`Step ${step} is not among those that are compared. To see it, compare with nothing.`);
    }
    this.page.goTo(this.view.name, step, { takeFocus: true });
  }

  async showExperts(router) {
    const step = Number(this.view.step);
    await this.change({ ...(await this.changesToShow("expert_load", router, step)), stat: "" });
    this.page.goTo(this.view.name, step, { takeFocus: true });
  }

  async changesToShow(kind, row, step) {
    const { line, parents } = await ask("locate", { ...runQuery(this.view), kind, name: row });
    if (line == null) return { kind, ...NO_SELECTION };
    const open = [...openLines(this.view), ...parents];
    if (WITH_MEMBERS.includes(kind)) open.push(line);
    return { kind, pattern: "", all: "", expanded: joinLines(open), name: line, row, step: String(step) };
  }

  async savePicture() {
    await this.updater.settled(); // Until then, the picture is of the view before.
    const { heatmap } = this.page;
    if (!heatmap.picture) throw new Error("There is no picture to save.");
    const { firsts, lasts } = heatmap.picture;
    const { kind, other, worst, pattern } = this.view;
    const title = `${this.updater.runNames.join(" against ")}: ${kind}, ${other ? "relative error" : statOf(this.view)}`;
    const notes = [this.updater.run.layout, `steps ${firsts[0]} to ${lasts.at(-1)}`];
    if (pattern.trim()) notes.push(`only names like ${pattern.trim()}`);
    else if (worst) notes.push("closed lines show the worst inside");
    if (other) notes.push("the second run's curves are dashed");
    const name = this.fileName("png");
    download(await pictureOf(heatmap, title, notes.join("; ")), name);
  }

  async saveNumbers() {
    const name = this.fileName("csv");
    const scalars = shownScalars(this.view, this.updater.run).join("\n");
    const { text } = await ask("csv", { ...pictureQuery(this.view), scalars, columns: this.updater.columns });
    download(new Blob([text], { type: "text/csv" }), name);
  }

  fileName(ending) {
    const { run, kind, other } = this.view;
    return `${run === "." ? "run" : run}-${kind}-${other ? "error" : statOf(this.view)}.${ending}`;
  }
}
