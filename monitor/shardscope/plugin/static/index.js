// TensorBoard calls `render` in the tab's frame.

import { element } from "./dom.js";
import { Tab } from "./tab.js";

export function render() {
  const sheet = element("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) });
  sheet.addEventListener("load", () => new Tab().start());
  document.head.append(sheet);
}
