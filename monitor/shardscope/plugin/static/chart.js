// Line charts. A series is a list of `[x, y]`, in which a y that is not finite comes as text.

import { element, FONT, format, surface, themed } from "./dom.js";

const WIDTH = 320;
const LEFT = 58;
const FEW_POINTS = 50;

const extent = (list) => [list.reduce((a, b) => Math.min(a, b)), list.reduce((a, b) => Math.max(a, b))];

/** The first run's curve is solid, and the one that it is compared with dashed. */
export const stylesOfRuns = () => [{ colour: themed("first") }, { colour: themed("second"), isDashed: true }];

/** Maps values to pixels. It is logarithmic if they are positive and far apart. */
export class ValueAxis {
  constructor(series, top, bottom) {
    const finite = series.flat().map(([, y]) => Number(y)).filter(Number.isFinite);
    [this.low, this.high] = extent(finite.length ? finite : [0]);
    this.hasValues = finite.length > 0;
    this.isLogarithmic = this.low > 0 && this.high / this.low > 20;
    Object.assign(this, { top, bottom });
  }

  yOf(value) {
    if (this.high === this.low) return (this.top + this.bottom) / 2;
    const lift = this.isLogarithmic ? Math.log : (y) => y;
    const share = (lift(value) - lift(this.low)) / (lift(this.high) - lift(this.low));
    return this.bottom - share * (this.bottom - this.top);
  }

  /** Writes its ends so that they end at `right`. */
  label(context, right) {
    if (!this.hasValues) return;
    context.fillStyle = themed("faint");
    context.textAlign = "right";
    if (this.high === this.low) {
      context.fillText(format(this.high, 3), right, this.yOf(this.high) + 4);
      return;
    }
    let digits = 3;
    const size = Math.max(Math.abs(this.high), Math.abs(this.low));
    while (digits < 12 && this.high - this.low < size * 10 ** (2 - digits)) digits++;
    context.fillText(format(this.high, digits), right, this.top + 5, LEFT - 4);
    context.fillText(format(this.low, digits), right, this.bottom + 2, LEFT - 4);
    if (!this.isLogarithmic) return;
    context.font = `italic ${FONT.replace("11px", "9px")}`;
    context.fillText("log", right, (this.top + this.bottom) / 2 + 3);
    context.font = FONT;
  }
}

/** A NaN or an infinity is a tick at the top, in the colour that the picture gives it. */
export function drawSeries(context, points, xOf, axis, { colour, isDashed = false, isJoined = true, dot = 3 }) {
  const special = { nan: themed("nan"), infinite: themed("infinite") };
  const hasDots = !isJoined || points.length < FEW_POINTS;
  Object.assign(context, { strokeStyle: colour, lineWidth: 1.5, lineJoin: "round" });
  context.setLineDash(isDashed ? [4, 3] : []);
  context.beginPath();
  let goesOn = false;
  for (const [x, text] of points) {
    const y = Number(text);
    if (Number.isFinite(y)) {
      context.fillStyle = colour;
      if (hasDots) context.fillRect(xOf(x) - dot / 2, axis.yOf(y) - dot / 2, dot, dot);
      if (goesOn) context.lineTo(xOf(x), axis.yOf(y));
      else context.moveTo(xOf(x), axis.yOf(y));
    } else {
      context.fillStyle = Number.isNaN(y) ? special.nan : special.infinite;
      context.fillRect(xOf(x) - dot / 2, axis.top, dot, 8);
    }
    goesOn = isJoined && Number.isFinite(y);
  }
  context.stroke();
}

/** A chart of the side panel. `at` is an x to mark, and `ends` are names for the first and last. */
export function chart(series, { height, styles, at, ends, label }) {
  const xs = series.flat().map(([x]) => x);
  if (!xs.length) return element("p", {}, "No values.");
  const canvas = element("canvas", { role: "img", "aria-label": label });
  const context = surface(canvas, WIDTH, height);
  const [first, last] = extent(xs);
  const axis = new ValueAxis(series, 5, height - 18);
  const xOf = (x) => LEFT + 4 + ((x - first) / (last - first || 1)) * (WIDTH - LEFT - 8);

  context.fillStyle = themed("line");
  for (const y of [axis.top, axis.bottom]) context.fillRect(LEFT, y, WIDTH - LEFT, 1);
  context.fillStyle = themed("faint");
  if (at >= first && at <= last) context.fillRect(xOf(at) - 0.5, axis.top, 1, axis.bottom - axis.top);
  const shorten = (text) => (String(text).length > 20 ? `…${text.slice(-19)}` : text);
  context.fillText(shorten(ends?.[0] ?? first), LEFT, height - 3);
  context.textAlign = "right";
  context.fillText(shorten(ends?.[1] ?? last), WIDTH, height - 3);
  axis.label(context, LEFT - 4);
  series.forEach((points, index) => drawSeries(context, points, xOf, axis, styles[index]));
  return canvas;
}
