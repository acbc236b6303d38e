// The side panel: what the run is, its alerts and warnings, and the selected cell's details.

import { detailsOf } from "./details.js";
import { countOf, element, refill } from "./dom.js";

const HINT = "Click a cell for its curves and how it was merged. Drag to zoom. Click a name with a + to open it.";
const NO_LOSS = 'The loss is not stored. To have it above the picture, call monitor.scalar("loss", loss).';

const keyOf = ({ step, rule, kind, name }) => JSON.stringify([step, rule, kind, name]);

export class Panel {
  followed = null;

  /** `actions` has follow(alert), hideHandled(isHidden), deselect() and showExperts(router). */
  constructor(actions) {
    this.actions = actions;
    this.summary = element("p", { class: "summary" });
    this.comparison = element("section", { class: "comparison", "aria-label": "Comparison" });
    this.title = element("span");
    this.hideHandled = element("input", { id: "hideHandled", type: "checkbox", onchange: (event) => actions.hideHandled(event.target.checked) });
    this.handledCount = element("span");
    this.handled = element("label", {}, this.hideHandled, this.handledCount);
    this.list = element("ul", { class: "alerts" });
    this.kept = element("div", { class: "kept" }); // Of the followed alert.
    this.alerts = element("section", { "aria-label": "Alerts" }, element("h2", {}, this.title, this.handled), this.list, this.kept);
    this.warnings = element("details", { class: "warnings" });
    this.changes = element("details", { class: "changes" });
    this.details = element("section", { id: "details", "aria-label": "Details" });
    this.node = element("aside", {}, this.summary, this.comparison, this.alerts, this.warnings, this.changes, this.details);
    this.clear();
  }

  clear() {
    for (const part of [this.summary, this.comparison, this.kept, this.details]) part.replaceChildren();
    this.alerts.hidden = this.warnings.hidden = this.changes.hidden = true;
  }

  /** `divergence` is the first difference of a comparison, as an alert. */
  showRun(run, { divergence, hidesHandled, isCompared }) {
    const { layout, rows, count, first, last, unfinished, alerts, damage, notices } = run;
    const isListed = alerts.some((alert) => alert.message === unfinished?.message);
    refill(
      this.summary,
      count ? `${layout}; ${countOf(rows, "row")}; steps ${first} to ${last}.` : `${layout}.`,
      unfinished && element("strong", {}, ` Stopped: ${isListed ? `in step ${unfinished.step}.` : unfinished.message}`),
      damage.length > 0 && element("strong", { class: "damage" }, ` Damaged: ${damage.join("; ")}.`),
      notices.length > 0 && element("strong", { class: "damage" }, ` Note: ${notices.join("; ")}.`),
    );
    this.showAlerts(run, divergence, hidesHandled);
    const whose = isCompared ? " in A" : "";
    this.title.textContent = run.alertCount ? `Alerts${whose} (${run.alertCount.toLocaleString("en")})` : `No alerts${whose}`;
    this.warnings.hidden = !run.warnings.length;
    const warnings = run.warnings.map(({ step, text }) => element("p", {}, `Around step ${step}: ${text}`));
    refill(this.warnings, element("summary", { "data-key": "warnings" }, countOf(warnings.length, "warning")), ...warnings);
    this.changes.hidden = !run.changes.length;
    const changes = run.changes.map(({ step, text }) => element("p", {}, `From step ${step}: ${text}`));
    refill(this.changes, element("summary", { "data-key": "changes" }, `${countOf(changes.length, "change")} of settings`), ...changes);
  }

  showAlerts({ alerts, alertCount, handledCount }, divergence, hidesHandled) {
    const listed = alerts.filter((alert) => !(hidesHandled && alert.handled));
    const more = alertCount - (hidesHandled ? handledCount : 0) - listed.length;
    this.alerts.hidden = false;
    this.handled.hidden = !handledCount;
    this.hideHandled.checked = hidesHandled;
    this.handledCount.textContent = `Hide ${handledCount.toLocaleString("en")} handled`;
    const items = [divergence, ...listed].filter(Boolean).map((alert) => this.itemOf(alert));
    refill(this.list, ...items, more > 0 && element("li", { class: "hint" }, `${more.toLocaleString("en")} more are in alerts.jsonl.`));
  }

  /** Only the one that has been followed shows all of its message. */
  itemOf(alert) {
    const { step, rule, message, handled } = alert;
    const attributes = { "data-key": keyOf(alert), title: message, onclick: () => this.actions.follow(alert) };
    const title = element("strong", {}, `step ${step} · ${rule}${handled ? " (handled)" : ""}`);
    const button = element("button", attributes, title, element("span", {}, message));
    button.classList.toggle("handled", Boolean(handled));
    button.classList.toggle("followed", keyOf(alert) === this.followed);
    return element("li", {}, button);
  }

  /** `lines` tell its position and its kept inputs. The list changes when the alerts are next shown. */
  markFollowed(alert, lines) {
    refill(this.kept, ...lines.map((line) => element("p", {}, line)));
    this.followed = keyOf(alert);
  }

  forgetFollowed() {
    this.kept.replaceChildren();
    this.followed = null;
  }

  scrollToFollowed() {
    this.node.scrollTop = 0;
    this.list.scrollTop = this.list.querySelector(".followed")?.offsetTop ?? this.list.scrollTop;
  }

  /** `runs` are the two runs' names, or one if there is no comparison. `result` is null until known. */
  showComparison(runs, result) {
    if (runs.length < 2) return this.comparison.replaceChildren();
    const verdict = element("strong", {}, result?.verdict ?? "Comparing…");
    const lines = [`A is ${runs[0]}, and B is ${runs[1]}.`, verdict, ...(result?.notes ?? [])];
    refill(this.comparison, ...lines.map((line) => element("p", {}, line)));
  }

  showHint(run) {
    this.showInPlaceOfDetails(HINT, ...([...run.context, ...run.scalars].includes("loss") ? [] : [NO_LOSS]));
  }

  showInPlaceOfDetails(...texts) {
    refill(this.details, ...texts.map((text) => element("p", { class: "hint" }, text)));
  }

  /** `options` are those of `detailsOf`. */
  showDetails(details, options) {
    const scrolled = this.node.scrollTop;
    refill(this.details, ...detailsOf(details, options, this.actions));
    this.node.scrollTop = scrolled;
  }
}
