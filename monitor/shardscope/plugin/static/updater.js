// Brings the page up to date with the view, and with a run that is still being written.

import { pictureQuery, runQuery, shownScalars, statOf, writeView } from "./address.js";
import { ask, CachedRoute } from "./api.js";
import { ALL_STEPS, correctionsFor } from "./corrections.js";
import { format } from "./dom.js";
import { howToBegin } from "./page.js";
import { Picture } from "./picture.js";

const POLL_MS = 3000;
const RESIZE_MS = 300;

/** A later update has begun, so this one's answers are dropped. */
class Superseded extends Error {}

export class Updater {
  // The server's answers.
  runs = null;
  run = null;
  comparison = null;
  routes = {
    heatmap: new CachedRoute("heatmap", (answer) => new Picture(answer)),
    context: new CachedRoute("context"),
    details: new CachedRoute("details"),
    divergence: new CachedRoute("divergence"),
  };

  runName = null; // That `run` is of.
  shownAttempts = null; // The runs and attempts that the page shows.
  shownVersion = null; // That of `run`, if the latest update went well.
  columns = null; // Those that the picture was asked for.
  isFromAddress = true; // Whether the view is one that a link, a reload or Back has brought.
  turn = 0;
  isUpdating = false;
  waiting = []; // Those to call once no update is under way.
  emptyZoom = null; // The steps that were asked for and are not there, and the notice that says so.

  /** `follow` shows an alert. */
  constructor(page, view, follow) {
    this.page = page;
    this.follow = follow;
    this.view = view;
  }

  start() {
    this.page.followTheme(() => this.update());
    this.followSize();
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
      if (!innerWidth) return; // Another of TensorBoard's tabs is shown.
      if (heatmap.picture) this.draw(heatmap.picture);
      clearTimeout(timer);
      if (this.columns && columns !== this.columns) timer = setTimeout(() => this.update(), RESIZE_MS);
    }).observe(this.page.heatmap.node);
  }

  /** The user has chosen something. */
  change(changes, { replace }) {
    this.view = { ...this.view, ...changes };
    writeView(this.view, { replace });
    this.page.notify("");
    return this.update();
  }

  /** The address has changed. */
  restore(view) {
    if (JSON.stringify(view) === JSON.stringify(this.view)) return;
    this.view = view;
    this.isFromAddress = true;
    this.page.notify("");
    this.update();
  }

  /** The run has changed, or lacks what the view asks for. */
  correct(changes, { isNewPlace = false } = {}) {
    this.view = { ...this.view, ...changes };
    if (innerWidth) writeView(this.view, { replace: !isNewPlace });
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

  /** It never throws. The steps below wait for each request through `current`. */
  async update({ isPoll = false } = {}) {
    const turn = ++this.turn;
    const current = async (request) => {
      const [outcome] = await Promise.allSettled([request]);
      if (turn !== this.turn) throw new Superseded();
      if (outcome.status === "rejected") throw outcome.reason;
      return outcome.value;
    };
    this.isUpdating = true;
    if (!isPoll) this.page.setBusy(true);
    try {
      if (isPoll || this.isFromAddress) this.runs = await current(ask("runs"));
      const posted = this.view.launch ? await this.findLaunch(current) : null;
      if (this.findRun()) {
        await this.describeRun(current);
        if (posted) this.followPosted(posted);
        await this.showRun(current, isPoll);
      }
    } catch (error) {
      if (!(error instanceof Superseded)) this.fail("This cannot be shown", error.message);
    } finally {
      if (turn === this.turn) {
        this.isUpdating = false;
        this.page.setBusy(false);
        for (const resolve of this.waiting.splice(0)) resolve();
      }
    }
  }

  /** Resolves when the page shows the view. */
  async settled() {
    if (this.isUpdating) await new Promise((resolve) => this.waiting.push(resolve));
  }

  fail(title, ...body) {
    this.shownVersion = null;
    this.showControls();
    this.page.panel.clear();
    this.page.say(title, ...body);
  }

  /** Turn the link of a posted alert into a view of its run. Returns what the link says of the alert. */
  async findLaunch(current) {
    const { launch, kind, name, step } = this.view;
    const { run, attempt } = await current(ask("launch", { launch, step }));
    this.correct({ launch: "", run, attempt, name: "", step: "" });
    return { kind, name, step: Number(step) };
  }

  async followPosted(posted) {
    await this.settled();
    const isPosted = (alert) => Object.keys(posted).every((key) => alert[key] === posted[key]);
    this.follow(this.run.alerts.find(isPosted) ?? posted);
  }

  /** A run that is gone is waited for, and never swapped for another. Returns whether it is there. */
  findRun() {
    const { runs, ours } = this.runs;
    if (!this.view.run && ours.length) this.correct({ run: ours[0] });
    if (this.runName !== this.view.run) this.run = null;
    const missing = [this.view.run, this.view.other].find((name) => name && !runs.includes(name));
    if (!this.view.run) {
      this.fail("No runs yet", ...howToBegin(runs.length > 0));
    } else if (missing) {
      this.fail(`There is no run ${missing}`, "It has been deleted or moved, or has not begun. It is shown as soon as it has a step.");
    }
    return Boolean(this.view.run) && !missing;
  }

  /** It asks again if a correction has chosen another attempt. */
  async describeRun(current) {
    let query = null;
    while (JSON.stringify(query) !== JSON.stringify(runQuery(this.view))) {
      query = runQuery(this.view);
      // If a chosen attempt is gone, the latest ones tell which there are.
      const run = await current(ask("run", query).catch(() => ask("run", { ...query, attempt: "", otherAttempt: "" })));
      const { changes, notice, isNewPlace } = correctionsFor(this.view, run, this.run, this.isFromAddress);
      if (this.runName !== this.view.run) this.page.panel.forgetFollowed();
      this.run = run;
      this.runName = this.view.run;
      this.correct(changes, { isNewPlace });
      if (notice) this.page.notify(notice);
    }
  }

  async showRun(current, isPoll) {
    const { page, run, isFromAddress } = this;
    const version = JSON.stringify(run);
    this.isFromAddress = false;
    this.showControls();
    if (isPoll && this.shownVersion === version) return;
    this.shownVersion = null;
    this.forgetOtherRuns();
    this.showPanel();
    if (!run.count) return page.say("No step was finished", run.unfinished.message);

    // The picture comes first, and then what takes longer.
    const picture = await this.fetchPicture(current, version);
    const { name, step, first, last, other } = this.view;
    if (picture.lines.length) {
      const scalars = shownScalars(this.view, run);
      page.heatmap.context.reserve([...run.context, ...scalars]);
      this.draw(picture);
      if (isFromAddress && name) page.goTo(name, Number(step), { takeFocus: false });
      await this.showDetails(current, picture, version);
      const query = { ...runQuery(this.view), first, last, scalars: scalars.join("\n") };
      page.heatmap.context.curves = await current(this.routes.context.ask(query, version));
      page.heatmap.drawContext();
    } else {
      page.say("Nothing matches", picture.reason);
    }
    if (other) {
      this.comparison = await current(this.routes.divergence.ask(runQuery(this.view), version));
      this.showPanel();
      if (picture.lines.length) this.draw(picture);
    }
    this.shownVersion = version;
  }

  /** What comes late must not stand beside another run's picture meanwhile. */
  forgetOtherRuns() {
    const attempts = JSON.stringify([runQuery(this.view), this.run.attempt, this.run.attemptIds]);
    if (attempts === this.shownAttempts) return;
    this.shownAttempts = attempts;
    this.comparison = null;
    this.page.heatmap.context.curves = {};
    this.page.panel.list.scrollTop = 0;
  }

  /** A zoom on steps that are gone, as after a resume, is given up. */
  async fetchPicture(current, version) {
    this.columns = this.page.columns;
    const fetch = () => current(this.routes.heatmap.ask({ ...pictureQuery(this.view), columns: this.columns }, version));
    await this.reviewEmptyZoom(current);
    const picture = await fetch();
    if (picture.hasSteps) return picture;
    const { first, last, other } = this.view;
    const steps = `${other ? "common steps" : "steps"} from ${first || "the start"} to ${last || "the end"}`;
    this.emptyZoom = { first, last, notice: `There are no ${steps}, so all are shown.` };
    this.page.addNotice(this.emptyZoom.notice);
    this.correct(ALL_STEPS);
    this.showControls();
    return fetch();
  }

  /** Take the notice of a zoom without steps away, once the run has reached them. */
  async reviewEmptyZoom(current) {
    if (!this.emptyZoom || !this.page.hasNotice(this.emptyZoom.notice)) return;
    const { first, last, notice } = this.emptyZoom;
    const { hasSteps } = await current(ask("heatmap", { ...pictureQuery(this.view), first, last, columns: 1 }));
    if (hasSteps) this.page.removeNotice(notice);
  }

  draw(picture) {
    const { kind, name, step, hideHandled } = this.view;
    const marks = [this.divergence, ...picture.marks].filter((mark) => mark && !(hideHandled && mark.handled));
    const selected = name && step ? { name, step: Number(step) } : null;
    this.page.draw(picture, { kind, stat: statOf(this.view), marks, selected });
  }

  showControls() {
    this.page.controls.show(this.view, this.runs?.runs ?? [], this.run);
  }

  showPanel() {
    const { panel } = this.page;
    const { hideHandled, other } = this.view;
    panel.showRun(this.run, { divergence: this.divergence, hidesHandled: Boolean(hideHandled), isCompared: Boolean(other) });
    panel.showComparison(this.runNames, this.comparison);
  }

  async showDetails(current, picture, version) {
    const { panel } = this.page;
    const { kind, name, row, step } = this.view;
    const isInPicture = picture.lines.some((line) => line.name === name && line.members) && picture.columnOf(Number(step)) >= 0;
    if (!step || !isInPicture) return panel.showHint(this.run);
    try {
      const details = await current(this.routes.details.ask({ ...pictureQuery(this.view), name, row, step }, version));
      panel.showDetails(details, { name, kind, stat: statOf(this.view), runs: this.runNames });
    } catch (error) {
      if (error instanceof Superseded) throw error;
      panel.showInPlaceOfDetails(error.message);
    }
  }
}
