// One run: what it runs, its progress as it happens, and then its measured step over the predicted one.

import { addressOf } from "../address.js";
import { el, fill, prose } from "../dom.js";
import { duration, longDuration } from "../format.js";
import { Latest, wasAborted } from "../latest.js";
import { Plot } from "../plot.js";
import { follow, untilAnswered } from "../recovery.js";
import { Problem, request, requestJson } from "../service.js";
import { Stack } from "../stack.js";
import { runActions } from "./run-actions.js";
import { describe, hasEnded, pathOf, statusBadge } from "./run-facts.js";

const REDRAW_MS = 200;
const FEW_STEPS = 12; // Below this, Plotly would put ticks between two steps.
const SHOWN_OPTIONS = ["data", "val_data", "val_share", "pack", "lr", "resume"];

export class RunDetail {
  id;
  #app;
  #run = null;
  #steps = [];
  #watching = new Latest();
  #readingLog = new Latest();
  #redrawDue = false;
  #head = el("div.toolbar");
  #facts = el("p.muted.run-facts");
  #progress = el("span.muted.grow.progress");
  #findings = el("div.findings");
  #curves = { loss: new Plot(), step_ms: new Plot() };
  #log = el("pre");
  #logBox = el("details", { ontoggle: () => this.#showLog() }, el("summary", {}, "Log"), this.#log);
  #problem = el("p.card.padded.bad.findings", { role: "alert", hidden: true });
  #card;
  #stack = new Stack({
    fetchWindow: async ({ title }, window, signal) =>
      (await this.#app.attempt(this.#fetchCharts(window, signal)))?.find((chart) => chart.title === title),
  });

  constructor(app) {
    this.#app = app;
    const curves = el("div.curves", {}, Object.values(this.#curves).map((plot) => plot.element));
    this.#card = el("section.card.padded.column", {}, this.#head, this.#facts, this.#findings, curves, this.#logBox);
    this.element = el("div.column.run", {}, this.#card, this.#problem, this.#stack.element);
    this.#clear();
  }

  watch(id) {
    if (id === this.id) return;
    this.id = id;
    this.#clear();
    const signal = this.#watching.start();
    if (id) this.#follow(signal).catch((error) => this.#showProblem(error));
  }

  #clear() {
    [this.#run, this.#steps] = [null, []];
    this.#card.hidden = this.#problem.hidden = this.#stack.element.hidden = true;
    this.#logBox.open = false;
    this.#readingLog.stop();
  }

  async #follow(signal) {
    const handlers = {
      onStart: () => (this.#steps = []),
      onEvent: ({ name, data }) => (name === "step" ? this.#addStep(data) : this.#showStatus(data)),
      isOver: () => this.#run !== null && hasEnded(this.#run),
    };
    await follow(`${pathOf(this.id)}/events`, handlers, signal);
    if (!this.#run.result) return;
    const charts = await untilAnswered(() => this.#fetchCharts({}, signal), signal);
    this.#stack.element.hidden = false;
    await this.#stack.show(charts);
  }

  #showProblem(error) {
    if (wasAborted(error)) return;
    if (!(error instanceof Problem)) reportError(error);
    const isGone = error.status === 404;
    if (isGone) this.#clear();
    const words = isGone ? `This service has no run ${this.id}. It may have been deleted.` : prose(error.message);
    fill(this.#problem, words).hidden = false;
  }

  async #fetchCharts(window, signal) {
    return (await requestJson(`${pathOf(this.id)}/view?${new URLSearchParams(window)}`, { signal })).charts;
  }

  #showStatus(run) {
    this.#run = run;
    const { kind, model, layout, batch, difference } = describe(run);
    const title = el("h3", {}, run.name ?? `Run ${run.id}`);
    const actions = runActions(this.#app, run, this.#steps.at(-1)?.step ?? 0);
    fill(this.#head, title, statusBadge(run), this.#progress, actions);
    const options = SHOWN_OPTIONS.filter((key) => run.request[key]).map((key) => `${key} ${run.request[key]}`.replace(/ true$/, ""));
    const lora = run.scenario.lora_rank && `LoRA rank ${run.scenario.lora_rank}`;
    const facts = [kind, model, layout, `batch ${batch}`, run.schedule, lora, ...options, run.name && run.id];
    const scenario = el("a", { href: addressOf({ view: "compare", plan: run.schedule, scenario: run.scenario }) }, "Open its scenario");
    fill(this.#facts, `${facts.filter(Boolean).join(" · ")} · `, scenario);
    const { differences = [], notes = [], max_grad_error, backend, measured_step_ms, predicted_step_ms } = run.result ?? {};
    const against = () => `Measured ${duration(measured_step_ms)} a step on ${backend}, against ${duration(predicted_step_ms)} predicted (${difference}).`;
    fill(
      this.#findings,
      (run.job_id || run.reason) && el("p.job", {}, jobState(run)),
      run.error && el("p.bad", {}, prose(run.error)),
      difference && el("p", {}, el("strong", {}, against())),
      typeof max_grad_error === "number" && el("p", {}, `Gradients differ from one process's by at most ${max_grad_error.toPrecision(2)}.`),
      [...differences, ...notes].map((sentence) => el("p.muted", {}, prose(sentence))),
    );
    this.#card.hidden = false;
    this.#drawSteps();
  }

  #addStep(step) {
    this.#steps.push(step);
    if (!this.#redrawDue) setTimeout(() => this.#drawSteps(), REDRAW_MS);
    this.#redrawDue = true;
  }

  #drawSteps() {
    this.#redrawDue = false;
    if (!this.#run) return;
    const steps = this.#steps;
    this.#progress.textContent = progressOf(this.#run, steps);
    for (const [key, plot] of Object.entries(this.#curves)) plot.element.hidden = !steps.some((step) => key in step);
    for (const [key, { data, layout }] of Object.entries(this.#app.choices.run_figures)) {
      const xaxis = { ...layout.xaxis, dtick: steps.length < FEW_STEPS ? 1 : undefined };
      const traces = data.flatMap((trace) => {
        const own = steps.filter((step) => trace.meta in step);
        return own.length ? [{ ...trace, x: own.map(({ step }) => step), y: own.map((step) => step[trace.meta]) }] : [];
      });
      this.#curves[key].draw({ layout: { ...layout, xaxis, showlegend: traces.length > 1 }, data: traces });
    }
    this.#showLog();
  }

  async #showLog() {
    if (!this.#logBox.open) return;
    const signal = this.#readingLog.start();
    const read = async () => (await request(`${pathOf(this.id)}/log`, { signal })).text();
    const text = await this.#app.attempt(untilAnswered(read, signal));
    if (!signal.aborted) this.#log.textContent = text || "Nothing yet.";
  }
}

function jobState({ job_id, status, reason }) {
  const state = { queued: "is pending", running: "is running" }[status] ?? "has ended";
  return `${job_id ? `Slurm job ${job_id} ${state}` : "Waiting for Slurm"}${reason ? `: ${reason}` : "."}`;
}

function progressOf(run, steps) {
  const last = steps.at(-1);
  const expected = !hasEnded(run) && run.expected_s > 0;
  const loss = (title, value) => value !== undefined && `${title} ${value?.toFixed(4) ?? "not finite"}`;
  if (last) {
    return [
      `step ${last.step}${run.steps ? ` of ${run.steps}` : ""}`,
      loss("loss", last.loss),
      loss("validation loss", steps.findLast((step) => "val_loss" in step)?.val_loss),
      last.step_ms > 0 && duration(last.step_ms),
      expected && last.step < run.steps && `${longDuration(run.expected_s * (1 - last.step / run.steps))} left`,
    ].filter(Boolean).join(" · ");
  }
  if (run.status === "queued") return run.job_id || run.reason ? "" : "Waiting for the runs before it…";
  if (expected) return `Expect ${perStep(run.expected_s / run.steps)} a step, and ${longDuration(run.expected_s)} in all.`;
  return hasEnded(run) ? "" : "Starting its ranks, and taking the first step…";
}

function perStep(seconds) {
  return seconds < 60 ? duration(1000 * seconds) : longDuration(seconds);
}
