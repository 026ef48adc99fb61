// The one tooltip, which follows the pointer.

import { el, fill } from "./dom.js";

const OFFSET_PX = 14;
const tooltip = document.body.appendChild(el("div.tooltip", { role: "tooltip", hidden: true }));

export function showTooltip({ clientX, clientY }, ...lines) {
  fill(tooltip, ...lines).hidden = false;
  const { width, height } = tooltip.getBoundingClientRect();
  const beside = (at, size, room) => (at + size + 2 * OFFSET_PX > room ? at - size - OFFSET_PX : at + OFFSET_PX);
  tooltip.style.translate = `${beside(clientX, width, innerWidth)}px ${beside(clientY, height, innerHeight)}px`;
}

export function hideTooltip() {
  tooltip.hidden = true;
}
