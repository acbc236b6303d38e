// The tab: it turns what the user does into a view, and brings the page up to date with that view.

import { joinLines, onNavigation, openLines, readView, statOf, writeView } from "./address.js";
import { ask, CachedRoute } from "./api.js";
import { ALL_STEPS, correctionsFor, NO_SELECTION } from "./corrections.js";
import { detailsOf } from "./details.js";
import { element, format } from "./dom.js";
import { howToBegin, Page } from "./page.js";
import { Picture } from "./picture.js";
import { download, pictureOf } from "./save.js";

const POLL_MS = 3000;
const RESIZE_MS = 300;
const AROUND_ALERT = 60; // Stored steps shown on each side of an alert.

/** A later update has begun, so this one's answers are dropped. */
class Superseded extends Error {}

export class Tab {
  view = readView();
  runs = null; // The server's answers that are shown.
  run = null;
  comparison = null;
  described = null; // The name that `run` is for.
  compared = null; // The runs and attempts that `comparison` is for.
  shownVersion = null; // That of the run, if the latest update went well.
  columns = null; // Those that the picture was asked for.
  turn = 0;
  isUpdating = false;
  isTyping = false;
  isFromAddress = true;
  routes = {
    heatmap: new CachedRoute("heatmap", (answer) => new Picture(answer)),
    context: new CachedRoute("context"),
    details: new CachedRoute("details"),
    divergence: new CachedRoute("divergence"),
  };

  start() {
    this.page = new Page({
      choose: (key, value) => this.choose(key, value),
      select: (cell) => this.change({ name: cell.line.name, row: cell.row ?? "", step: String(cell.step) }),
      zoom: (range) => this.change(range ? { first: String(range[0]), last: String(range[1]) } : ALL_STEPS),
      toggle: (name) => this.toggle(name),
      follow: (alert) => this.attempt(() => this.follow(alert)),
      hideHandled: (isHidden) => this.change({ hideHandled: isHidden ? "yes" : "" }),
      savePicture: () => this.attempt(() => this.savePicture()),
      saveNumbers: () => this.attempt(() => this.saveNumbers()),
    });
    this.page.followTheme(() => this.update());
    this.followSize();
    onNavigation(() => this.navigate());
    const poll = async () => {
      const isWatched = !document.hidden && innerWidth > 0;
      if (isWatched && !this.isUpdating && !this.page.heatmap.cursor.drag) await this.update({ isPoll: true });
      setTimeout(poll, POLL_MS);
    };
    this.update().then(() => setTimeout(poll, POLL_MS));
  }

  followSize() {
    let timer;
    new ResizeObserver(() => {
      const { heatmap, columns } = this.page;
      if (!innerWidth) return;
      if (heatmap.picture) this.draw(heatmap.picture);
      clearTimeout(timer);
      if (this.columns && columns !== this.columns) timer = setTimeout(() => this.update(), RESIZE_MS);
    }).observe(this.page.heatmap.node);
  }

  // What the user does.

  change(changes, { replace = false } = {}) {
    this.view = { ...this.view, ...changes };
    this.isTyping = false;
    writeView(this.view, { replace });
    this.page.notify("");
    return this.update();
  }

  navigate() {
    const view = readView();
    if (JSON.stringify(view) === JSON.stringify(this.view)) return;
    Object.assign(this, { view, isFromAddress: true, isTyping: false });
    this.page.notify("");
    this.update();
  }

  choose(key, value) {
    const changes = { [key]: value };
    if (key === "run") Object.assign(changes, ALL_STEPS, { attempt: "", latest: "" });
    if (key === "run" && [value, this.view.run].includes(this.view.other)) changes.other = "";
    if (key === "attempt") changes.latest = "";
    if (key === "attempt" && this.view.other === this.view.run) changes.otherAttempt = "";
    if ("other" in changes) changes.otherAttempt = "";
    this.change(changes, { replace: key === "pattern" && this.isTyping }); // Back undoes a whole word.
    this.isTyping = key === "pattern";
  }

  toggle(name) {
    const open = openLines(this.view);
    if (!open.delete(name)) open.add(name);
    this.change({ expanded: joinLines(open) });
  }

  /** Zoom in on an alert's step, and open the lines down to its tensor. */
  async follow(alert) {
    const { kind, name } = alert;
    const { first, last, count, kinds } = this.run;
    this.page.panel.markFollowed(alert);
    if (!count) return this.showPanel();
    const step = Math.min(alert.step, last); // An unfinished step has no column.
    const reach = Math.ceil((AROUND_ALERT * (last - first + 1)) / count);
    const changes = count > 2 * AROUND_ALERT ? { first: String(step - reach), last: String(step + reach) } : { ...ALL_STEPS };
    if (Object.hasOwn(kinds, kind)) Object.assign(changes, await this.changesToShow(kind, name, step));
    await this.change(changes);
    this.page.panel.scrollToFollowed();
    this.goTo(this.view.name, step, { takeFocus: true });
  }

  async changesToShow(kind, row, step) {
    const { line, parents } = await ask("locate", { ...this.runQuery, kind, name: row });
    if (line == null) return { kind, ...NO_SELECTION };
    const expanded = joinLines([...openLines(this.view), ...parents, ...(kind === "expert_load" ? [line] : [])]);
    return { kind, pattern: "", all: "", expanded, name: line, row, step: String(step) };
  }

  async showExperts(router) {
    await this.change({ ...(await this.changesToShow("expert_load", router, this.view.step)), stat: "" });
    this.goTo(this.view.name, Number(this.view.step), { takeFocus: true });
  }

  goTo(name, step, options) {
    const { heatmap } = this.page;
    if (heatmap.picture) heatmap.cursor.goTo(name, step, options);
  }

  async savePicture() {
    const { heatmap } = this.page;
    const { firsts, lasts } = heatmap.picture;
    const { kind, other, worst, pattern } = this.view;
    const title = `${this.runNames.join(" against ")}: ${kind}, ${other ? "relative error" : statOf(this.view)}`;
    const notes = [this.run.layout, `steps ${firsts[0]} to ${lasts.at(-1)}`];
    if (pattern.trim()) notes.push(`only names like ${pattern.trim()}`);
    else if (worst) notes.push("closed lines show the worst inside");
    download(await pictureOf(heatmap, title, notes.join("; ")), this.fileName("png"));
  }

  async saveNumbers() {
    const { text } = await ask("csv", { ...this.pictureQuery, columns: this.columns });
    download(new Blob([text], { type: "text/csv" }), this.fileName("csv"));
  }

  fileName(ending) {
    const run = this.view.run === "." ? "run" : this.view.run;
    return `${run}-${this.view.kind}-${this.view.other ? "error" : statOf(this.view)}.${ending}`;
  }

  async attempt(action) {
    try {
      await action();
    } catch (error) {
      this.page.notify(error.message);
    }
  }

  // Bringing the page up to date.

  get runQuery() {
    const { run, attempt, other, otherAttempt } = this.view;
    return { run, attempt, other, otherAttempt };
  }

  get pictureQuery() {
    const { kind, relative, all, worst, pattern, expanded, first, last } = this.view;
    return { ...this.runQuery, kind, stat: statOf(this.view), relative, all, worst, pattern, expanded, first, last };
  }

  /** With their attempts, where they have several. */
  get runNames() {
    const { attempt, attempts, otherAttempt, otherAttempts } = this.run;
    const nameOf = (run, number, all) => (all.length > 1 ? `${run} (attempt ${number})` : run);
    const names = [nameOf(this.view.run, attempt, attempts)];
    if (this.view.other) names.push(nameOf(this.view.other, otherAttempt, otherAttempts));
    return names;
  }

  /** The first difference of a comparison, as an alert. */
  get divergence() {
    const first = this.comparison?.first;
    if (!first) return null;
    const message = `${first.kind} ${first.name}: ${first.stat} is ${format(first.a)} against ${format(first.b)}`;
    return { ...first, rule: "first divergence", message };
  }

  /** Change the view without the user's doing. */
  correct(changes, { isNewPlace = false } = {}) {
    this.view = { ...this.view, ...changes };
    if (innerWidth) writeView(this.view, { replace: !isNewPlace });
  }

  async update({ isPoll = false } = {}) {
    const turn = ++this.turn;
    const current = async (request) => {
      const [outcome] = await Promise.allSettled([request]);
      if (turn !== this.turn) throw new Superseded();
      if (outcome.status === "rejected") throw outcome.reason;
      return outcome.value;
    };
    this.isUpdating = true;
    if (!isPoll) document.body.setAttribute("aria-busy", "true");
    try {
      if (isPoll || !this.runs || this.isFromAddress) this.runs = await current(ask("runs"));
      if (await this.findRun(current)) await this.showRun(current, isPoll);
    } catch (error) {
      if (!(error instanceof Superseded)) this.fail("This cannot be shown", error.message);
    } finally {
      if (turn === this.turn) {
        this.isUpdating = false;
        document.body.removeAttribute("aria-busy");
      }
    }
  }

  fail(title, ...body) {
    this.shownVersion = null;
    this.page.controls.show(this.view, this.runs?.runs ?? [], this.run);
    this.page.panel.clear();
    this.page.say(title, ...body);
  }

  /** Sets `this.run`, and corrects the view. Returns false if it has said why there is no run. */
  async findRun(current) {
    const { runs, own } = this.runs;
    if (!this.view.run && own.length) this.correct({ run: own[0] });
    if (this.described !== this.view.run) this.run = null;
    if (!this.view.run) {
      this.fail("No runs yet", ...howToBegin(runs.length > 0));
      return false;
    }
    const missing = [this.view.run, this.view.other].find((name) => name && !runs.includes(name));
    if (missing) {
      const advice = "It has been deleted or moved, or has not begun. It is shown as soon as it has a step.";
      this.fail(`There is no run ${missing}`, advice);
      return false;
    }

    let query;
    while (query !== JSON.stringify(this.runQuery)) {
      query = JSON.stringify(this.runQuery);
      const run = await current(ask("run", this.runQuery));
      const { changes, notice, isNewPlace } = correctionsFor(this.view, run, this.run, this);
      Object.assign(this, { run, described: this.view.run });
      this.correct(changes, { isNewPlace });
      if (notice) this.page.notify(notice);
    }
    return true;
  }

  async showRun(current, isPoll) {
    const { page, run, routes, isFromAddress } = this;
    const version = JSON.stringify(run);
    this.isFromAddress = false;
    page.controls.show(this.view, this.runs.runs, run);
    if (isPoll && this.shownVersion === version) return;
    const compared = JSON.stringify([this.runQuery, run.attempt, run.attemptIds]);
    if (compared !== this.compared) {
      Object.assign(this, { compared, comparison: null });
      page.panel.list.scrollTop = 0;
    }
    this.shownVersion = null;
    this.showPanel();
    if (!run.count) return page.say("No step was finished", run.unfinished.message);

    const picture = await this.fetchPicture(current, version);
    if (picture.lines.length) {
      page.heatmap.context.reserve(run.context);
      this.draw(picture);
      if (isFromAddress && this.view.name) this.goTo(this.view.name, Number(this.view.step), { takeFocus: false });
      await this.showDetails(current, picture, version);
      const { first, last } = this.view;
      page.heatmap.context.curves = await current(routes.context.ask({ ...this.runQuery, first, last }, version));
      page.heatmap.drawContext();
    } else {
      page.say("Nothing matches", picture.reason);
    }
    if (this.view.other) {
      this.comparison = await current(routes.divergence.ask(this.runQuery, version));
      this.showPanel();
      if (picture.lines.length) this.draw(picture);
    }
    this.shownVersion = version;
  }

  /** A zoom on steps that are gone, as after a resume, is given up. */
  async fetchPicture(current, version) {
    this.columns = this.page.columns;
    const fetch = () => current(this.routes.heatmap.ask({ ...this.pictureQuery, columns: this.columns }, version));
    const picture = await fetch();
    if (picture.hasSteps) return picture;
    const { first, last } = this.view;
    const { notice } = this.page;
    this.page.notify(`${notice.textContent} There are no steps from ${first || "the start"} to ${last || "the end"}, so all are shown.`.trim());
    this.correct(ALL_STEPS);
    this.page.controls.show(this.view, this.runs.runs, this.run);
    return fetch();
  }

  draw(picture) {
    const { kind, name, step, hideHandled } = this.view;
    const marks = [this.divergence, ...picture.marks].filter((mark) => mark && !(hideHandled && mark.handled));
    const selected = name && step ? { name, step: Number(step) } : null;
    this.page.draw(picture, { kind, stat: statOf(this.view), marks, selected });
  }

  showPanel() {
    const { panel } = this.page;
    panel.showRun(this.run, { divergence: this.divergence, hidesHandled: Boolean(this.view.hideHandled) });
    panel.showComparison(this.runNames, this.comparison);
  }

  async showDetails(current, picture, version) {
    const { panel } = this.page;
    const { kind, name, row, step } = this.view;
    if (!step || !picture.lines.some((line) => line.name === name && line.members)) return panel.showHint(this.run);
    try {
      const details = await current(this.routes.details.ask({ ...this.pictureQuery, name, row, step }, version));
      const onClose = () => this.change(NO_SELECTION);
      const onRouter = (router) => this.attempt(() => this.showExperts(router));
      panel.showDetails(detailsOf(details, { name, kind, stat: statOf(this.view), runs: this.runNames, onClose, onRouter }));
    } catch (error) {
      if (error instanceof Superseded) throw error;
      panel.showDetails([element("p", {}, error.message)]);
    }
  }
}
