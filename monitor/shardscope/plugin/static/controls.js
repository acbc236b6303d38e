// The menus above the picture, and the buttons below it.

import { shownScalars, statOf } from "./address.js";
import { countOf, element } from "./dom.js";

export class Controls {
  inputs = {};

  /** `actions` has choose(key, value), toggleScalar(name), zoom(null), savePicture() and saveNumbers(). */
  constructor(actions) {
    const input = (tag, key, attributes) => (this.inputs[key] = element(tag, { id: key, ...attributes }));
    const menu = (key, title) => {
      const onchange = (event) => actions.choose(key, event.target.value);
      return element("label", {}, title, input("select", key, { onchange }));
    };
    const oninput = (event) => actions.choose("pattern", event.target.value);
    this.header = element(
      "header",
      {},
      menu("run", "Run"),
      menu("attempt", "Attempt"),
      menu("other", "Compare with"),
      menu("otherAttempt", "Its attempt"),
      menu("kind", "Kind"),
      menu("stat", "Statistic"),
      menu("relative", "Colour"),
      menu("all", "Rows"),
      menu("worst", "Closed lines show"),
      element("label", {}, "Curves", input("select", "scalars", { onchange: (event) => actions.toggleScalar(event.target.value) })),
      element("label", {}, "Only names like", input("input", "pattern", { type: "search", placeholder: "*.mlp", oninput })),
    );
    this.reset = element("button", { id: "reset", hidden: "", onclick: () => actions.zoom(null) }, "Show all steps");
    this.buttons = element(
      "div",
      { class: "buttons" },
      this.reset,
      element("button", { id: "savePicture", onclick: actions.savePicture }, "Save picture"),
      element("button", { id: "saveNumbers", onclick: actions.saveNumbers }, "Save CSV"),
    );
  }

  /** `run` is the server's answer, or null while there is none. */
  show(view, runs, run) {
    const same = (names) => names.map((name) => [name, name]);
    const attempts = run?.attempts ?? [];
    const others = runs.filter((name) => name !== view.run);
    const itself = attempts.length > 1 || (view.other && view.other === view.run) ? [[view.run, "another attempt"]] : [];
    this.offer("run", view.run, same(runs));
    this.offer("attempt", view.attempt, [["", run ? `${run.latest} (latest)` : "latest"], ...attempts.map(optionOfAttempt)]);
    this.offer("other", view.other, [["", "nothing"], ...itself, ...same(others)]);
    this.offer("otherAttempt", view.otherAttempt, (run?.otherAttempts ?? []).map(optionOfAttempt));
    this.offer("kind", view.kind, same(Object.keys(run?.kinds ?? {})), { marksMissing: false });
    this.offer("stat", statOf(view), same(run?.kinds[view.kind] ?? []), { marksMissing: false });
    this.offer("relative", view.relative, [["", "by value"], ["yes", "against own history"]]);
    this.offer("all", view.all, [["", "tree"], ["yes", "all"]]);
    this.offer("worst", view.worst, [["", "their own value"], ["yes", "the worst inside"]]);
    const shown = run ? shownScalars(view, run) : [];
    const scalars = (run?.scalars ?? []).map((name) => [name, `${shown.includes(name) ? "hide" : "show"} ${name}`]);
    this.offer("scalars", "", [["", `${shown.length} of ${scalars.length} more`], ...scalars]);
    this.inputs.scalars.parentNode.hidden = !scalars.length;

    const { attempt, otherAttempt, relative, all, worst, pattern } = this.inputs;
    attempt.parentNode.hidden = attempts.length < 2 && !view.attempt;
    otherAttempt.parentNode.hidden = !view.otherAttempt || (view.otherAttempt === "1" && run?.otherAttempts.length === 1);
    relative.parentNode.hidden = Boolean(view.other);
    all.disabled = Boolean(view.pattern.trim());
    worst.disabled = Boolean(view.all) || all.disabled;
    if (pattern.value !== view.pattern) pattern.value = view.pattern;
    this.reset.hidden = !view.first && !view.last;
  }

  /** Fill a menu with pairs of a value and a text. It is changed in place, since it may be open. */
  offer(key, chosen, options, { marksMissing = true } = {}) {
    const menu = this.inputs[key];
    if (chosen && !options.some(([value]) => value === chosen)) {
      options = [...options, [chosen, marksMissing ? `${chosen} (not found)` : chosen]];
    }
    while (menu.options.length > options.length) menu.options[options.length].remove();
    options.forEach(([value, text], index) => {
      const option = menu.options[index] ?? menu.appendChild(element("option"));
      if (option.getAttribute("value") !== value) option.value = value;
      if (option.textContent !== text) option.textContent = text;
    });
    if (menu.value !== chosen) menu.value = chosen;
  }
}

function optionOfAttempt({ number, first_step: first, last_step: last, resumes, alert_count: alerts }) {
  const steps = first === last ? `step ${first}` : `steps ${first} to ${last}`;
  const parts = [first == null ? "no finished step" : steps];
  if (resumes) parts.push(`resumes ${resumes}`);
  if (alerts) parts.push(countOf(alerts, "alert"));
  return [String(number), `${number}: ${parts.join(", ")}`];
}
