// Each rank's peak memory by part, with the marks up to which it is safe and up to which it fits.

import { partsBar } from "./breakdown.js";
import { el, fill } from "./dom.js";
import { legend } from "./legend.js";
import { fitBadge } from "./table.js";

/** Fills `card` for one row of a comparison, or hides it if that has no memory to show. */
export function showMemory(card, { schedule, memory }) {
  card.hidden = !memory;
  if (!memory) return;
  const { ranks, scale_gib, safe_gib, usable_gib, caption, legend: styles } = memory;
  const line = ({ parts, peak, fit }, rank) => {
    const bar = partsBar(parts, styles, ({ gib }) => gib / scale_gib);
    const track = el("div.track", {}, bar);
    track.style.setProperty("--safe", `${(100 * safe_gib) / scale_gib}%`);
    track.style.setProperty("--usable", `${(100 * usable_gib) / scale_gib}%`);
    return el("li", {}, el("span.muted", {}, `Rank ${rank}`), track, el("span.peak", {}, peak), fitBadge(fit));
  };
  fill(
    card,
    el("div.toolbar", {}, el("h3", {}, `Peak memory of ${schedule}`), el("span.muted.grow", {}, caption), legend(styles)),
    el("ul.rank-bars", { tabindex: 0, "aria-label": "Ranks" }, ranks.map(line)),
  );
}
