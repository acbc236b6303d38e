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

/**
 * Replace an element's children, unless they are the same, so that a live refresh undoes no click
 * and no selection of text. Of those with a `data-key`, the one with the focus keeps it.
 */
export function refill(parent, ...children) {
  const filled = element("div", {}, ...children);
  if (filled.innerHTML === parent.innerHTML && !filled.querySelector("canvas")) return;
  const key = parent.contains(document.activeElement) ? document.activeElement.dataset.key : null;
  const scrolled = parent.scrollTop;
  parent.replaceChildren(...filled.childNodes);
  parent.scrollTop = scrolled;
  const successor = [...parent.querySelectorAll("[data-key]")].find((node) => node.dataset.key === key);
  successor?.focus({ preventScroll: true });
}

/** Set some of `left`, `top`, `width` and `height`, in pixels. */
export function place(node, box) {
  for (const [side, pixels] of Object.entries(box)) node.style[side] = `${pixels}px`;
  return node;
}

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export const countOf = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const FONT = "11px Roboto, system-ui, sans-serif";

/** Size a canvas in CSS pixels, and return a context that draws sharply in them. */
export function surface(canvas, width, height) {
  const ratio = Math.min(window.devicePixelRatio || 1, 30000 / height);
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  context.scale(ratio, ratio);
  context.font = FONT;
  return context;
}

export const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

export function format(value, digits = 7) {
  if (value == null) return "none";
  value = Number(value);
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+inf" : "-inf";
  if (Number.isSafeInteger(value) && (digits > 4 || Math.abs(value) < 1e5)) return String(value);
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
