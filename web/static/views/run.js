// One run: its progress as it happens, and then its measured step over the predicted one.

import { button, el, fill, prose } from "../dom.js";
import { duration } from "../format.js";
import { Latest } from "../latest.js";
import { Plot } from "../plot.js";
import { request, requestEvents, requestJson } from "../service.js";
import { Stack } from "../stack.js";
import { describe, hasEnded, statusBadge } from "./run-facts.js";

const REDRAW_MS = 200;
const BEFORE_FIRST_STEP = { queued: "Waiting for the runs before it…", running: "Starting its ranks…" };
const FEW_STEPS = 12; // Below this, Plotly would put ticks between two steps.

export class RunDetail {
  #app;
  #id;
  #run = null;
  #steps = [];
  #watching = new Latest();
  #readingLog = new Latest();
  #redrawDue = false;
  #head = el("div.toolbar");
  #progress = el("span.muted.grow");
  #findings = el("div.findings");
  #curves = { loss: new Plot(), step_ms: new Plot() };
  #log = el("pre");
  #logBox = el("details", { ontoggle: () => this.#showLog() }, el("summary", {}, "Log"), this.#log);
  #stack = new Stack({
    fetchWindow: async ({ title }, window, signal) =>
      (await this.#app.attempt(this.#fetchCharts(window, signal)))?.find((chart) => chart.title === title),
  });

  constructor(app) {
    this.#app = app;
    const curves = el("div.curves", {}, Object.values(this.#curves).map((plot) => plot.element));
    const card = el("section.card.padded.column", {}, this.#head, this.#findings, curves, this.#logBox);
    this.element = el("div.column.run", { hidden: true }, card, this.#stack.element);
  }

  watch(id) {
    if (id === this.#id) return;
    [this.#id, this.#steps] = [id, []];
    this.element.hidden = this.#stack.element.hidden = true;
    this.#logBox.open = false;
    const signal = this.#watching.start();
    if (id) this.#app.attempt(this.#follow(signal));
  }

  get #path() {
    return `v1/runs/${encodeURIComponent(this.#id)}`;
  }

  async #follow(signal) {
    try {
      for await (const { name, data } of requestEvents(`${this.#path}/events`, signal)) {
        if (name === "step") this.#addStep(data);
        else this.#showStatus(data);
      }
    } finally {
      // If the service went away first, the next refresh connects again.
      if (!signal.aborted && (this.#run?.id !== this.#id || !hasEnded(this.#run))) this.#id = null;
    }
    if (this.#id && this.#run.status === "succeeded") {
      const charts = await this.#fetchCharts({}, signal);
      this.#stack.element.hidden = false;
      this.#stack.show(charts);
    }
  }

  async #fetchCharts(window, signal) {
    return (await requestJson(`${this.#path}/view?${new URLSearchParams(window)}`, { signal })).charts;
  }

  #showStatus(run) {
    this.#run = run;
    const facts = describe(run);
    const cancel = () => this.#app.attempt(request(`${this.#path}/cancel`, { json: {} }));
    const title = el("h3", {}, [facts.Schedule, facts.Kind, run.id].join(" · "));
    fill(this.#head, title, statusBadge(run), this.#progress, !hasEnded(run) && button("", "Cancel", cancel));
    const { differences = [], notes = [], max_grad_error, backend } = run.result ?? {};
    const against = `Measured ${facts.Measured} a step on ${backend}, against ${facts.Predicted} predicted (${facts.Difference}).`;
    fill(
      this.#findings,
      run.error && el("p.bad", {}, prose(run.error)),
      facts.Difference && el("p", {}, el("strong", {}, against)),
      max_grad_error >= 0 && el("p", {}, `Gradients differ from one process's by at most ${max_grad_error.toPrecision(2)}.`),
      [...differences, ...notes].map((sentence) => el("p.muted", {}, prose(sentence))),
    );
    this.element.hidden = false;
    this.#drawSteps();
  }

  #addStep(step) {
    this.#steps.push(step);
    if (!this.#redrawDue) setTimeout(() => this.#drawSteps(), REDRAW_MS);
    this.#redrawDue = true;
  }

  #drawSteps() {
    this.#redrawDue = false;
    const last = this.#steps.at(-1);
    const total = this.#run?.request.steps;
    const loss = typeof last?.loss === "number" && `loss ${last.loss.toFixed(4)}`;
    const progress = last && [`step ${last.step}${total ? ` of ${total}` : ""}`, loss, duration(last.step_ms)];
    this.#progress.textContent = progress?.filter(Boolean).join(" · ") ?? BEFORE_FIRST_STEP[this.#run?.status] ?? "";
    for (const [key, plot] of Object.entries(this.#curves)) plot.element.hidden = !(last && key in last);
    const x = this.#steps.map(({ step }) => step);
    for (const [key, { data, layout }] of Object.entries(this.#app.choices.run_figures)) {
      const xaxis = { ...layout.xaxis, dtick: x.length < FEW_STEPS ? 1 : undefined };
      const y = this.#steps.map((step) => step[key]);
      this.#curves[key].draw({ layout: { ...layout, xaxis }, data: [{ ...data[0], x, y }] });
    }
    this.#showLog();
  }

  async #showLog() {
    if (!this.#logBox.open) return;
    const signal = this.#readingLog.start();
    const text = await this.#app.attempt(request(`${this.#path}/log`, { signal }).then((reply) => reply.text()));
    if (!signal.aborted) this.#log.textContent = text || "Nothing yet.";
  }
}
