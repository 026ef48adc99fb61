// Where a step's time went, as one bar in a table's row.

import { el } from "./dom.js";
import { paint, swatch } from "./legend.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

/** A step of `longestMs` fills the cell, so the bars of a table share one scale. */
export function breakdownBar({ breakdown }, styles, longestMs) {
  const segment = ({ style: key, ms, text }) => {
    const style = styles[key];
    const explain = (event) =>
      showTooltip(event, el("strong", {}, swatch(style), `${style.name}: ${text}`), el("div.muted", {}, style.meaning));
    const part = paint(el("i", { onmousemove: explain }), style);
    part.style.width = `${(100 * ms) / longestMs}%`;
    return part;
  };
  const inWords = breakdown.map(({ style, text }) => `${styles[style].name} ${text}`).join("; ");
  return el("div.breakdown", { role: "img", "aria-label": inWords, onmouseleave: hideTooltip }, breakdown.map(segment));
}
