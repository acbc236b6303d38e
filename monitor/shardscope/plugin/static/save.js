// Files that pass a view on: a picture that explains itself, and its numbers.

import { AXIS_HEIGHT, drawStepAxis, INDENT, textOf, whyWithheld, widthOfLabels } from "./axes.js";
import { drawStrip, STRIP_HEIGHT } from "./context.js";
import { element, FONT, themed } from "./dom.js";
import { alertCells, LEAST_LINE_HEIGHT as LINE_HEIGHT } from "./heatmap.js";

const MARGIN = 16;
const TITLE_HEIGHT = 44;
const FLAGS_HEIGHT = 16;
const LEGEND_HEIGHT = 40;
const PLOT_WIDTH = 900;
const SHARPNESS = 2;
const MOST_LINES = 1000; // Browsers make no canvas of more than 32,767 pixels a side.

export function download(blob, name) {
  const url = URL.createObjectURL(blob);
  element("a", { href: url, download: name.replace(/[^\p{L}\p{N}._-]+/gu, "_") }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/** A PNG of the figure with all its lines, whether or not they are scrolled into the window. */
export function pictureOf(heatmap, title, subtitle) {
  const { picture, context: charts } = heatmap;
  const [first, stop] = heatmap.linesAround(MOST_LINES);
  if (stop - first < picture.lines.length) subtitle += `; lines ${first + 1} to ${stop} of ${picture.lines.length}`;
  const left = MARGIN + widthOfLabels(picture.lines);
  const top = TITLE_HEIGHT + charts.titles.length * STRIP_HEIGHT + FLAGS_HEIGHT;
  const plot = { left, top, width: PLOT_WIDTH, height: (stop - first) * LINE_HEIGHT };
  const [width, height] = [left + PLOT_WIDTH + MARGIN, top + plot.height + AXIS_HEIGHT + LEGEND_HEIGHT];

  const canvas = element("canvas", { width: SHARPNESS * width, height: SHARPNESS * height });
  const context = canvas.getContext("2d");
  context.scale(SHARPNESS, SHARPNESS);
  context.fillStyle = themed("paper");
  context.fillRect(0, 0, width, height);
  context.font = `700 ${FONT.replace("11px", "14px")}`;
  write(context, title, MARGIN, 20, "ink", width - 2 * MARGIN);
  context.font = FONT;
  write(context, subtitle, MARGIN, 36, "faint", width - 2 * MARGIN);

  charts.titles.forEach((name, index) => {
    const box = { ...plot, top: TITLE_HEIGHT + index * STRIP_HEIGHT };
    drawStrip(context, charts.curves[name] ?? [], picture, box);
    write(context, name, MARGIN, box.top + STRIP_HEIGHT / 2 + 4, "ink");
  });
  drawLines(context, heatmap, first, stop, plot);
  drawAlerts(context, heatmap, first, stop, plot);
  drawStepAxis(context, picture, { ...plot, top: top + plot.height });
  drawLegend(context, heatmap.scale, left, top + plot.height + AXIS_HEIGHT + 8);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/png"));
}

function write(context, text, x, y, colour, width) {
  Object.assign(context, { fillStyle: themed(colour), textAlign: "left" });
  context.fillText(text, x, y, width);
  return context.measureText(text).width;
}

function drawLines(context, { picture, scale }, first, stop, { left, top, width, height }) {
  const cells = element("canvas");
  scale.paint(cells, first, stop - first);
  context.imageSmoothingEnabled = false;
  context.drawImage(cells, left, top, width, height);
  Object.assign(context, { strokeStyle: themed("faint"), lineWidth: 1 });
  context.setLineDash([]);
  context.strokeRect(left - 0.5, top - 0.5, width + 1, height + 1);
  for (let index = first; index < stop; index++) {
    const line = picture.lines[index];
    const y = top + (index - first + 1) * LINE_HEIGHT - 4;
    write(context, textOf(line), MARGIN + line.parents.length * INDENT, y, "ink");
    if (line.withheld) write(context, "!", left - 9, y, "alarm");
    if (line.withheld && !picture.hasValues(index)) write(context, whyWithheld(line), left + 6, y, "ink", width - 12);
  }
}

function drawAlerts(context, { picture, marks, kind }, first, stop, { left, top, width }) {
  const middleOf = (column) => left + ((column + 0.5) * width) / picture.columns;
  for (const mark of marks.toReversed()) {
    const column = picture.columnOf(mark.step);
    if (column < 0) continue;
    context.fillStyle = themed(mark.handled ? "faint" : "alarm");
    context.fill(new Path2D(`M ${middleOf(column)} ${top - 3} l -6 -10 h 12 z`));
  }
  for (const { line, column } of alertCells(picture, marks, kind)) {
    if (line < first || line >= stop) continue;
    for (const [strokeStyle, lineWidth] of [["#000", 4], ["#fff", 2]]) {
      Object.assign(context, { strokeStyle, lineWidth });
      context.beginPath();
      context.arc(middleOf(column), top + (line - first + 0.5) * LINE_HEIGHT, 8, 0, 2 * Math.PI);
      context.stroke();
    }
  }
}

function drawLegend(context, scale, left, top) {
  const barWidth = 240;
  let x = left + write(context, scale.title, left, top + 9, "faint") + 12;
  const gradient = context.createLinearGradient(x, 0, x + barWidth, 0);
  scale.stops.forEach((colour, index, all) => gradient.addColorStop(index / (all.length - 1), colour));
  context.fillStyle = gradient;
  context.fillRect(x, top, barWidth, 10);
  scale.marks.forEach((mark, index) => {
    const share = index / 2;
    write(context, mark, x + share * (barWidth - context.measureText(mark).width), top + 23, "faint");
  });
  x += barWidth + 16;
  for (const [label, colour] of scale.keys) {
    context.fillStyle = colour;
    context.fillRect(x, top, 14, 10);
    x += write(context, label, x + 19, top + 9, "faint") + 35;
  }
}
