// What is drawn over a figure of lanes, and changes with the zoom: seams between bars, the labels
// that fit, and the micro-batch being followed.

import { svg } from "./dom.js";

const CHARACTER_PX = 5.8;
const LABELLED_LANE_PX = 10;
const SEAMED_BAR_PX = 3;
// A weight gradient is off a micro-batch's route, and transfers lie along it anyway.
const OFF_ROUTE = new Set(["weight_grad", "communication"]);

/** A bar comes as an array, in the order of the fields of `Bar` in figures/lanes.py. */
export function readBar([start, end, style, label, detail, microBatches]) {
  return { start, end, style, label, detail, microBatches };
}

/** Returns the overlay's elements. `toPx` turns a time into pixels from the left of `width`. */
export function overlay({ lanes, legend }, toPx, width, followed) {
  const [seams, labels, highlights, route] = [[], [], [], []];
  for (const { bars, top_px: top, height_px: height } of lanes) {
    const labelled = height >= LABELLED_LANE_PX;
    for (const row of bars) {
      const bar = readBar(row);
      const [left, right] = [toPx(bar.start), toPx(bar.end)];
      const isFollowed = bar.microBatches.includes(followed);
      if (isFollowed && !OFF_ROUTE.has(bar.style)) route.push([left, right, top + height / 2]);
      if (right < 0 || left > width) continue;
      const x = Math.max(left, 0);
      const room = Math.min(right, width) - x;
      if (isFollowed) {
        const box = { x, y: top, width: Math.max(room, 1.5), height };
        highlights.push(svg("rect", { ...box, class: "followed", fill: `var(--${legend[bar.style].colour})` }));
      }
      if (labelled && room >= SEAMED_BAR_PX) seams.push(`M${right} ${top}v${height}`);
      const fits = bar.label && labelled && room >= bar.label.length * CHARACTER_PX + 2;
      if (fits && (followed === null || isFollowed)) {
        const place = { x: x + room / 2, y: top + height / 2 + 3.5 };
        labels.push(svg("text", { ...place, class: bar.style.startsWith("idle") && "idle" }, bar.label));
      }
    }
  }
  return [
    svg("path", { class: "seams", d: seams.join("") }),
    svg("path", { class: "route", d: hops(route) }),
    ...highlights,
    ...labels,
  ];
}

function hops(route) {
  route.sort(([one], [other]) => one - other);
  const hop = ([left, , y], index) => `M${route[index][1]} ${route[index][2]}L${left} ${y}`;
  return route.slice(1).map(hop).join("");
}
