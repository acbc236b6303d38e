// The words beside the cell that is pointed at.

import { whyWithheld } from "./axes.js";
import { clamp, countOf, element, format, place } from "./dom.js";
import { isHeadingLine } from "./picture.js";

export class Tip {
  node = element("div", { class: "tip", role: "status", hidden: "" });

  /** `box` is the cell's, in the window. */
  show(cell, picture, stat, box) {
    const notes = notesOn(cell, picture).map((note) => element("small", {}, note));
    const reading = isHeadingLine(cell.line) ? "Open: its parts follow." : `step ${cell.step}: ${readingOf(cell, picture, stat)}`;
    this.node.replaceChildren(element("strong", {}, cell.row ?? cell.line.name), element("div", {}, reading), ...notes);
    this.node.hidden = false;
    place(this.node, { left: 0 }); // Near the window's edge, it would wrap.
    const [width, height] = [this.node.offsetWidth, this.node.offsetHeight];
    const left = box.right + width + 20 > innerWidth ? box.left - width - 12 : box.right + 12;
    const top = box.bottom + height + 12 > innerHeight ? box.top - height - 8 : box.bottom + 8;
    place(this.node, { left: Math.max(left, 0), top: clamp(top, 0, innerHeight - height) });
  }

  hide() {
    this.node.hidden = true;
  }
}

function readingOf({ line, value, baseline, tolerance }, picture, stat) {
  if (value == null) return picture.tolerances ? "not both runs have a value" : "no value";
  if (picture.tolerances) {
    if (Number.isNaN(value)) return "only one run holds a NaN";
    return `error ${formatError(value)} (tolerance ${formatError(tolerance)})`;
  }
  const ratio = Math.abs(value) / baseline;
  const usual = baseline > 0 && Number.isFinite(ratio) ? ` (×${format(ratio, 3)} the usual)` : "";
  return `${line.member?.title ?? stat} ${format(value)}${usual}`;
}

/** As `shardscope compare` prints it. */
function formatError(error) {
  if (error === 0) return "0";
  return Number.isFinite(error) ? error.toExponential(1).replace(/e([+-])(\d)$/, "e$10$2") : "inf";
}

function notesOn({ line, value, first, last }, picture) {
  const notes = [];
  if (value != null && last > first) {
    const isPicked = line.member && picture.isSummarised;
    const steps = `steps ${first} to ${last}`;
    notes.push(isPicked ? `of ${steps}, only those are read where its layer had an extreme` : `the extreme of ${steps}`);
  }
  if (value != null && line.shows === "worst") notes.push(`the worst of ${countOf(line.members, "row")} in ${line.name}`);
  if (value != null && line.shows === "merged") notes.push(`as one tensor: those of its ${countOf(line.members, "weight")} that have a value here`);
  if (line.withheld && (value == null || line.members > 1)) notes.push(whyWithheld(line));
  return notes;
}
