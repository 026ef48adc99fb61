// Charts stacked on one time axis. They zoom together and follow the same micro-batch.

import { Chart } from "./chart.js";
import { button, el, fill } from "./dom.js";
import { Latest } from "./latest.js";
import { legend } from "./legend.js";
import { readBar } from "./overlay.js";

const ZOOM_HELP = "Zoom: drag, Ctrl+scroll, + or −. Pan: ← →. Fit: double-click or 0.";
const JOBS_HELP = "Follow a micro-batch: click a job, [ or ]; Esc stops. A rank's stages are pale and dark in turn.";
const OPS_HELP = "AR is all-reduce, AG all-gather, RS reduce-scatter and A2A all-to-all; the forward's are pale.";
const DEEPEST_ZOOM = 1e7;
const WINDOW_MARGIN = 0.25; // Fetched on either side, so that a short pan needs no request.

/** Following a micro-batch that an edit has removed would dim every bar. */
function mayHold({ detailed, lanes }, microBatch) {
  return !detailed || lanes.some(({ bars }) => bars.some((bar) => readBar(bar).microBatches.includes(microBatch)));
}

export class Stack {
  #entries = new Map(); // By title: {chart, whole, shown, latest}.
  #extent = 1;
  #look = { range: [0, 1], critical: true, followed: null };
  #drawing = null;
  #fetchWindow;
  #legend = el("div.grow");
  #list = el("div.charts", {
    tabindex: 0,
    role: "group",
    "aria-label": "Timelines",
    onkeydown: (event) => this.#onKey(event),
    // Plotly keeps a click from moving the focus, and the keys would go to the last field.
    onpointerdown: () => this.#list.focus({ preventScroll: true }),
    onwheel: (event) => this.#onWheel(event),
  });
  #followed = el("input.narrow", {
    type: "number",
    min: 0,
    placeholder: "none",
    oninput: ({ target }) => this.#follow(target.value === "" ? null : target.valueAsNumber, target.value),
  });
  #notFound = el("span.bad", { role: "status" });

  /**
   * `fetchWindow(chart, {start_ms, end_ms}, signal)` gives a chart in more detail, or nothing.
   * Charts of ops have no micro-batches or critical path, so they pass `ofJobs: false`.
   */
  constructor({ title = null, fetchWindow = null, ofJobs = true } = {}) {
    this.#fetchWindow = fetchWindow;
    const critical = el("input", {
      type: "checkbox",
      checked: true,
      onchange: ({ target }) => this.#change({ critical: target.checked }),
    });
    const zoom = el(
      "div.joined",
      { title: ZOOM_HELP },
      button("", "−", () => this.#scale(2), { "aria-label": "Zoom out" }),
      button("", "+", () => this.#scale(0.5), { "aria-label": "Zoom in" }),
      button("", "Fit", () => this.zoom()),
    );
    const toolbar = el(
      "div.toolbar.sticky",
      {},
      title && el("h3", {}, title),
      this.#legend,
      ofJobs && el("label.inline", {}, critical, "Critical path"),
      ofJobs && el("label.inline", {}, "Follow", this.#followed),
      this.#notFound,
      zoom,
    );
    const help = el("p.hint", {}, `${ZOOM_HELP} ${ofJobs ? JOBS_HELP : OPS_HELP}`);
    this.element = el("section.card.stack", {}, toolbar, this.#list, help);
  }

  /** Replaces the charts. A zoom stays as it is, for as long as there is something in it. */
  show(charts) {
    const [start, end] = this.#look.range;
    const wasWhole = end - start >= this.#extent;
    const before = this.#entries;
    this.#entries = new Map();
    for (const whole of charts) {
      const entry = before.get(whole.title) ?? { chart: this.#newChart(), latest: new Latest() };
      if (entry.whole !== whole) Object.assign(entry, { whole, shown: whole });
      this.#entries.set(whole.title, entry);
      before.delete(whole.title);
    }
    for (const { chart, latest } of before.values()) {
      latest.stop();
      chart.remove();
    }
    const elements = [...this.#entries.values()].map(({ chart }) => chart.element);
    fill(this.#list, charts.length ? elements : el("p.empty", {}, "Tick a row of the table to draw its timeline."));
    fill(this.#legend, legend(Object.assign({}, ...charts.map((chart) => chart.legend))));
    const { followed } = this.#look;
    if (followed !== null && !charts.some((chart) => mayHold(chart, followed))) this.#follow(null);
    this.#extent = Math.max(0, ...charts.map((chart) => chart.extent_ms)) || 1;
    return this.zoom(wasWhole || start >= this.#extent ? undefined : [start, end]);
  }

  /** Shows a range of time, moved and cut to lie within the step. By default, all of it. */
  zoom([start, end] = [0, this.#extent]) {
    const span = Math.min(Math.max(end - start, this.#extent / DEEPEST_ZOOM), this.#extent);
    const from = Math.min(Math.max(start, 0), this.#extent - span);
    const range = [from, from + span];
    for (const entry of this.#entries.values()) this.#chooseDetail(entry, range);
    return this.#change({ range });
  }

  #newChart() {
    return new Chart({
      onZoom: (range) => this.zoom(range),
      onReset: () => this.zoom(),
      onFollow: (microBatch) => this.#follow(microBatch === this.#look.followed ? null : microBatch),
    });
  }

  /** Changes made within one frame, as by a wheel or a held key, are drawn once. */
  #change(look) {
    this.#look = { ...this.#look, ...look };
    this.#drawing ??= new Promise(requestAnimationFrame).then(() => {
      this.#drawing = null;
      return Promise.all([...this.#entries.values()].map(({ chart, shown }) => chart.draw(shown, this.#look)));
    });
    return this.#drawing;
  }

  /** A large timeline comes with narrow jobs merged. Zooming asks for the window in view. */
  async #chooseDetail(entry, [start, end]) {
    const { whole, shown, latest } = entry;
    const signal = latest.start();
    if (whole.detailed || !this.#fetchWindow) return;
    const covered = shown.window[0] <= start && shown.window[1] >= Math.min(end, whole.extent_ms);
    if (covered && shown.detailed) return;
    if (!covered) entry.shown = whole;
    if (end - start >= whole.extent_ms || start >= whole.extent_ms) return;
    const margin = WINDOW_MARGIN * (end - start);
    const window = { start_ms: Math.max(0, start - margin), end_ms: end + margin };
    const detail = await this.#fetchWindow(whole, window, signal);
    if (!detail || signal.aborted) return;
    entry.shown = detail;
    this.#change({});
  }

  #follow(followed, text = followed ?? "") {
    const isMissing = followed !== null && ![...this.#entries.values()].some(({ whole }) => mayHold(whole, followed));
    if (this.#followed.value !== `${text}`) this.#followed.value = text;
    this.#notFound.textContent = isMissing ? `There is no micro-batch ${followed}.` : "";
    this.#change({ followed: isMissing ? null : followed });
  }

  #scale(factor, about = 0.5) {
    const [start, end] = this.#look.range;
    const fixed = start + about * (end - start);
    this.zoom([fixed - (fixed - start) * factor, fixed + (end - fixed) * factor]);
  }

  #pan(share) {
    const [start, end] = this.#look.range;
    this.zoom([start, end].map((ms) => ms + share * (end - start)));
  }

  #onKey(event) {
    const { followed } = this.#look;
    const action = {
      "+": () => this.#scale(0.5),
      "=": () => this.#scale(0.5),
      "-": () => this.#scale(2),
      0: () => this.zoom(),
      ArrowLeft: () => this.#pan(-0.25),
      ArrowRight: () => this.#pan(0.25),
      "[": () => this.#follow(followed ? followed - 1 : null),
      "]": () => this.#follow((followed ?? -1) + 1),
      Escape: () => this.#follow(null),
    }[event.key];
    if (!action || event.metaKey || event.ctrlKey !== event.altKey) return; // AltGr is both.
    event.preventDefault();
    action();
  }

  #onWheel(event) {
    const [first] = this.#entries.values();
    const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!first?.chart.data || !(event.ctrlKey || sideways)) return;
    event.preventDefault();
    if (sideways) this.#pan(event.deltaX / this.#list.clientWidth);
    else this.#scale(Math.exp(event.deltaY / 200), first.chart.shareAt(event));
  }
}
