// The server's answer for a view: lines against columns of steps, and what each cell holds.

import { unpack } from "./api.js";

export class Picture {
  constructor(answer) {
    Object.assign(this, answer);
    for (const key of ["values", "steps", "choices", "baselines", "tolerances"]) {
      this[key] = answer[key] ? unpack(answer[key]) : null;
    }
    this.columns = answer.firsts?.length ?? 0;
  }

  /** The column that holds a step, or the next one. -1 if the step is out of view. */
  columnOf(step) {
    return step >= this.firsts[0] ? this.lasts.findIndex((last) => last >= step) : -1;
  }

  nearestColumn(step) {
    if (step > this.lasts.at(-1)) return this.columns - 1;
    return Math.max(this.columnOf(step), 0);
  }

  /** Where a step is on the axis, from 0 to 1. Columns are equally wide, however many they hold. */
  shareOf(step) {
    const column = this.nearestColumn(step);
    const [first, last] = [this.firsts[column], this.lasts[column]];
    if (step < first && column > 0) {
      const gap = first - this.lasts[column - 1];
      return (column + 0.5 - (first - step) / gap) / this.columns;
    }
    return (column + (step - first + 0.5) / (last - first + 1)) / this.columns;
  }

  /** An open module has a heading and, below its parts, an output of the same name. */
  lineNamed(name, { isHeading = false } = {}) {
    const named = (line) => line.name === name;
    const exact = this.lines.findIndex((line) => named(line) && isHeadingLine(line) === isHeading);
    return exact >= 0 ? exact : this.lines.findIndex(named);
  }

  /** The line of a row, or the closed line that hides it. -1 if there is none. */
  lineOfRow(name) {
    const hides = (line) => line.expandable && !line.open && [".", ":"].some((mark) => name.startsWith(line.name + mark));
    const own = this.lines.findIndex((line) => line.rows?.includes(name));
    if (own >= 0) return own;
    return this.lines.findIndex((line) => line.name === name || hides(line));
  }

  baselineOf(line, column) {
    const own = this.lines[line].baselines;
    return own ? Number(own[this.choiceOf(line, column)]) : this.baselines[line];
  }

  choiceOf(line, column) {
    return this.choices?.[line * this.columns + column] ?? 0;
  }

  cell(line, column) {
    const index = line * this.columns + column;
    const hasValue = this.steps[index] >= 0;
    const rows = this.lines[line].rows ?? [];
    return {
      line: this.lines[line],
      row: hasValue || rows.length === 1 ? rows[this.choiceOf(line, column)] : undefined,
      step: hasValue ? this.steps[index] : this.firsts[column],
      first: this.firsts[column],
      last: this.lasts[column],
      value: hasValue ? this.values[index] : null,
      baseline: this.baselines ? this.baselineOf(line, column) : null,
      tolerance: this.tolerances?.[index],
    };
  }

  hasValues(line) {
    return this.steps.subarray(line * this.columns, (line + 1) * this.columns).some((step) => step >= 0);
  }
}

export const isHeadingLine = (line) => line.shows === "nothing";
