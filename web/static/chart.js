// One figure of lanes in a stack. Plotly draws the axes and the curves, over the bars and under their labels.

import { paintBars } from "./bars.js";
import { el, fill, svg } from "./dom.js";
import { duration } from "./format.js";
import { swatch } from "./legend.js";
import { overlay, readBar } from "./overlay.js";
import { Plot } from "./plot.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const REACH_PX = 3; // How far from a narrow bar the pointer may be.
const CURVE_STEP_PX = 3; // A curve needs no more detail than this.

export class Chart {
  data = null;
  #look = null; // {range, critical, followed}, the same for the whole stack.
  #caption = el("figcaption");
  #overlay = svg("svg", { class: "overlay", "aria-hidden": "true" });
  #bars = el("canvas.bars", { "aria-hidden": "true" });
  #plot;

  constructor({ onZoom, onReset, onFollow }) {
    const plotly_relayout = (change) => {
      if ("xaxis.range[0]" in change) onZoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
    };
    this.#plot = new Plot({
      config: { doubleClick: false },
      events: { plotly_relayout, plotly_doubleclick: onReset },
      onDraw: () => {
        this.#drawBars();
        this.#drawOverlay();
      },
    });
    const pointing = {
      onmousemove: (event) => this.#hover(event),
      onmouseleave: hideTooltip,
      onmousedown: hideTooltip,
      onclick: (event) => onFollow(this.#barAt(event)?.microBatches[0] ?? null),
    };
    const canvas = el("div.canvas", pointing, this.#bars, this.#plot.element, this.#overlay);
    this.element = el("figure.chart", {}, this.#caption, canvas);
  }

  async draw(data, look) {
    const sameFigure = data === this.data && look.range === this.#look.range && look.critical === this.#look.critical;
    [this.data, this.#look] = [data, look];
    this.element.classList.toggle("following", look.followed !== null);
    if (sameFigure) return this.#drawOverlay();
    fill(
      this.#caption,
      el("h3", {}, data.title),
      el("span", {}, data.caption),
      !data.detailed && el("span.badge", {}, "narrow jobs merged"),
      el("span.grow"),
      data.warning && el("span.badge.bad", {}, data.warning),
      el("span", {}, data.memory),
    );
    const { data: traces, layout } = data.figure;
    await this.#plot.draw({
      data: traces
        .filter((trace) => look.critical || trace.name !== "critical")
        .map((trace) => (trace.name === "memory" ? thinned(trace, look.range, Math.ceil(innerWidth / CURVE_STEP_PX)) : trace)),
      layout: { ...layout, xaxis: { ...layout.xaxis, range: [...look.range] } },
    });
  }

  remove() {
    this.#plot.remove();
    this.element.remove();
  }

  /** Returns where the pointer is, as a share of the time axis. */
  shareAt({ clientX }) {
    return (clientX - this.#overlay.getBoundingClientRect().left) / this.#width;
  }

  get #width() {
    const { l, r } = this.data.figure.layout.margin;
    return Math.max(1, this.#plot.width - l - r);
  }

  #toPx() {
    const [start, end] = this.#look.range;
    const pxPerMs = this.#width / (end - start);
    return (ms) => (ms - start) * pxPerMs;
  }

  #drawBars() {
    const { margin, height } = this.data.figure.layout;
    this.#bars.style.left = `${margin.l}px`;
    paintBars(this.#bars, this.data, this.#toPx(), this.#width, height);
  }

  #drawOverlay() {
    const { margin, height } = this.data.figure.layout;
    Object.assign(this.#overlay.style, { left: `${margin.l}px`, width: `${this.#width}px`, height: `${height}px` });
    fill(this.#overlay, overlay(this.data, this.#toPx(), this.#width, this.#look.followed));
  }

  #barAt(event) {
    const box = this.#overlay.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const lane = this.data.lanes.find(({ top_px, height_px }) => y >= top_px - 1 && y <= top_px + height_px);
    if (!lane || x < 0 || x > box.width) return null;
    const toPx = this.#toPx();
    let [nearest, nearestPx] = [null, REACH_PX];
    for (const row of lane.bars) {
      const awayPx = Math.max(toPx(row[0]) - x, x - toPx(row[1]));
      if (awayPx < nearestPx) [nearest, nearestPx] = [row, awayPx];
    }
    return nearest && { lane: lane.name, ...readBar(nearest) };
  }

  #hover(event) {
    const bar = this.#barAt(event);
    if (!bar) return hideTooltip();
    const style = this.data.legend[bar.style];
    const title = style.meaning ? `${style.name}: ${style.meaning}` : style.name;
    const when = `${duration(bar.start, 6)} to ${duration(bar.end, 6)}`;
    showTooltip(
      event,
      el("strong", {}, swatch(style), title),
      el("div", {}, bar.detail),
      el("div.muted", {}, `${duration(bar.end - bar.start)} · ${when} · ${bar.lane}`),
    );
  }
}

/** Keeps the highest and the last point of each of `count` intervals of a range, and those beside it. */
function thinned(trace, [start, end], count) {
  const { x, y, customdata } = trace;
  const intervalOf = (ms) => (ms === null ? NaN : Math.max(-1, Math.min(count, Math.floor((count * (ms - start)) / (end - start)))));
  const kept = [];
  for (let first = 0, last = 0; first < x.length; first = ++last) {
    let highest = first;
    const interval = intervalOf(x[first]);
    while (last + 1 < x.length && intervalOf(x[last + 1]) === interval) if (y[++last] > y[highest]) highest = last;
    if (interval === count) highest = first; // Only the first after the range shapes the line within it.
    kept.push(...(highest === last ? [last] : [highest, last]));
  }
  const pick = (values) => kept.map((index) => values[index]);
  return { ...trace, x: pick(x), y: pick(y), customdata: pick(customdata) };
}
