// The key to the colours and hatchings of bars.

import { el } from "./dom.js";

/** Paints an element as the figures paint a bar of this style. */
export function paint(element, { colour, hatch }) {
  element.classList.add("painted");
  element.style.setProperty("--paint", `var(--${colour})`);
  if (hatch) element.dataset.hatch = hatch;
  return element;
}

export function swatch(style) {
  return paint(el("i.swatch"), style);
}

export function legend(styles) {
  const inOrder = Object.values(styles).sort((one, other) => one.order - other.order);
  const entry = (style) => el("li", { title: style.meaning || null }, swatch(style), style.name);
  return el("ul.legend", {}, inOrder.map(entry));
}
