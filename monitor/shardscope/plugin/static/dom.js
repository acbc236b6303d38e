// Small helpers. Names come from users' files, so they only ever enter the page as text nodes.

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

/** Size a canvas in CSS pixels, and return a context that draws sharply in them. */
export function surface(canvas, width, height) {
  const ratio = Math.min(window.devicePixelRatio || 1, 30000 / height);
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  context.scale(ratio, ratio);
  context.font = "11px Roboto, system-ui, sans-serif";
  return context;
}

export const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

export function format(value, digits = 7) {
  if (value == null) return "none";
  value = Number(value);
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+inf" : "-inf";
  if (digits > 4 && Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

/** About `count` round whole numbers from `low` to `high`. */
export function ticks(low, high, count) {
  const rough = Math.max((high - low) / count, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const found = [];
  for (let tick = Math.ceil(low / gap) * gap; tick <= high; tick += gap) found.push(tick);
  return found;
}
