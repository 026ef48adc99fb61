// Paints the bars of lanes on a canvas. As SVG, tens of thousands of them take seconds.

import { colourLookup } from "./plot.js";

const TILE_PX = 5;
const THIN_LANE_PX = 10; // In a thinner lane, a bar too short to see is a hairline.
// Lines across a tile, as shares of its side, for each of `Style.hatch` in figures/style.py.
const RISING = [[-1, 2, 2, -1], [-1, 1, 1, -1], [0, 2, 2, 0]];
const FALLING = RISING.map(([x0, y0, x1, y1]) => [x0, 1 - y0, x1, 1 - y1]);
const HATCHES = { "/": RISING, "\\": FALLING, x: [...RISING, ...FALLING], ".": [[0.35, 0.5, 0.65, 0.5]] };

/** `toPx` turns a time into pixels from the left of the canvas. */
export function paintBars(canvas, { lanes, legend }, toPx, width, height) {
  Object.assign(canvas, { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  for (const { bars, top_px: top, height_px: thickness } of lanes) {
    const isThin = thickness < THIN_LANE_PX;
    // One path for each style and lane, so that bars narrower than a pixel add up within it.
    const paths = [new Map(), new Map()];
    for (const [start, end, style, , , , pale] of bars) {
      const [left, right] = [Math.max(toPx(start), -1), Math.min(toPx(end), width + 1)];
      if (right <= left) continue;
      const own = paths[Number(pale)];
      if (!own.has(style)) own.set(style, new Path2D());
      if (isThin && right - left < 1) own.get(style).rect(Math.floor(left), top, 1, thickness);
      else own.get(style).rect(left, top, right - left, thickness);
    }
    for (const [pale, own] of paths.entries()) {
      for (const [style, path] of own) {
        context.fillStyle = fillOf(context, legend[style], pale);
        context.fill(path);
      }
    }
  }
}

function fillOf(context, { colour, hatch }, pale) {
  const lookUp = colourLookup();
  if (!hatch) return lookUp(`var(--${colour}${pale ? "-pale" : ""})`);
  const side = Math.round(TILE_PX * devicePixelRatio);
  const tile = new OffscreenCanvas(side, side).getContext("2d");
  Object.assign(tile, { fillStyle: lookUp("var(--idle)"), strokeStyle: lookUp(`var(--${colour})`), lineWidth: side / 6 });
  tile.fillRect(0, 0, side, side);
  for (const [x0, y0, x1, y1] of HATCHES[hatch]) {
    tile.moveTo(x0 * side, y0 * side);
    tile.lineTo(x1 * side, y1 * side);
  }
  tile.stroke();
  const pattern = context.createPattern(tile.canvas, "repeat");
  pattern.setTransform(new DOMMatrix().scale(1 / devicePixelRatio));
  return pattern;
}
