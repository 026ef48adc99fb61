// A whole and its parts as one bar: where a step's time went, or a rank's memory.

import { el } from "./dom.js";
import { paint, swatch } from "./legend.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

/** `shareOf(part)` is its share of the bar's box, so that several bars can have one scale. */
export function partsBar(parts, styles, shareOf) {
  const segment = (part) => {
    const style = styles[part.style];
    const explain = (event) =>
      showTooltip(event, el("strong", {}, swatch(style), `${style.name}: ${part.text}`), el("div.muted", {}, style.meaning));
    const element = paint(el("i", { onmousemove: explain }), style);
    element.style.width = `${100 * shareOf(part)}%`;
    return element;
  };
  const inWords = parts.map(({ style, text }) => `${styles[style].name} ${text}`).join("; ");
  return el("div.breakdown", { role: "img", "aria-label": inWords, onmouseleave: hideTooltip }, parts.map(segment));
}
