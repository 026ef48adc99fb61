// Starts the chosen plan on the service's machine, or in its Slurm cluster.

import { button, el, fill, prose } from "../dom.js";
import { downloadMenu } from "../downloads.js";
import { longDuration } from "../format.js";
import { planPicker, storedPlan } from "../plans.js";
import { pause } from "../recovery.js";
import { Problem, requestJson } from "../service.js";
import { trainingOptions } from "./run-options.js";

const TRAINS_ANYWHERE = { model: "tiny", device: "cpu", pp: 2, micro_batches: 8 };
const DEFAULT_STEPS = 10;
const LONG_REHEARSAL_S = 600; // Above this, the user is asked first.
const DOUBLE_CLICK_MS = 600;

/** Starts a run and opens it. It takes as long as a double click, so that its button misses the second. */
export async function startRun(app, json) {
  const doubleClick = pause(DOUBLE_CLICK_MS);
  const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
  const run = await requestJson("v1/runs", { json, headers });
  app.update({ run: run.id });
  await doubleClick;
}

export function launcher(app) {
  const { plans } = app;
  const picker = planPicker(app);
  const options = trainingOptions();
  const [facts, expected] = [el("span.muted"), el("span.muted.expected")];
  const steps = el("input.narrow", { name: "steps", inputmode: "numeric", placeholder: DEFAULT_STEPS, oninput: showExpected });
  const name = el("input.run-name", { name: "name", "aria-label": "Name", placeholder: "Name (optional)" });
  const verify = el("input", { type: "checkbox" });
  const refusal = el("section.card.padded.column.refusal", { role: "alert", hidden: true });
  const downloads = downloadMenu(app);
  const stepCount = () => steps.value.trim() || DEFAULT_STEPS;
  const rehearsalS = (reply) => (stepCount() * plans.chosen(reply).step_ms) / 1000;

  function showExpected() {
    const seconds = plans.current && rehearsalS(plans.current);
    expected.textContent = seconds > 0 ? `A rehearsal takes ${longDuration(seconds)}.` : "";
  }

  async function rehearse(reply) {
    const seconds = rehearsalS(reply);
    const question = `This rehearsal takes ${longDuration(seconds)}, since each job sleeps for its predicted time. Start it?`;
    if (!(seconds > LONG_REHEARSAL_S) || confirm(question)) await start(reply, { rehearse: true });
  }

  async function train(reply) {
    if (options.isUploading()) return refuse({ message: "The data is still being uploaded." });
    await start(reply, { verify: verify.checked, ...options.values() });
  }

  async function start(reply, settings) {
    refuse(null);
    const json = { steps: stepCount(), name: name.value.trim() || undefined, ...settings };
    try {
      await startRun(app, { plan_id: await storedPlan(plans.chosen(reply)), ...json });
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      if (reply === plans.current) refuse(error);
    }
  }

  function refuse(problem) {
    const { message = "", commands = {}, key = null } = problem ?? {};
    const elsewhere = Object.entries(commands).flatMap(([title, text]) => [el("h3", {}, title), el("pre", {}, text)]);
    // The rest of that message repeats the commands, for those who read it in a script.
    const reason = elsewhere.length ? `${message.split(". ")[0]}. Download the plan, and start it elsewhere:` : message;
    downloads.hidden = !elsewhere.length;
    fill(refusal, el("div.toolbar", {}, el("p.bad.grow", {}, prose(reason)), downloads), elsewhere).hidden = !problem;
    options.blame(key);
    for (const input of [steps, name]) input.setAttribute("aria-invalid", input.name === key);
  }

  async function refresh(signal) {
    await options.refresh(signal);
    const reply = await plans.load(signal);
    picker.show(reply);
    const { warning } = plans.chosen(reply);
    fill(facts, reply.facts.join(" · "), warning && el("span.bad", {}, ` · ${warning}`));
    options.element.hidden = !plans.chosen(reply).scenario.model;
    showExpected();
  }

  refuse(null);
  app.addEventListener("change", () => refuse(null));
  const needsModel = (reply) => !plans.chosen(reply).scenario.model && "Training needs a model";
  const tiny = button(".link", "Try a tiny model", () => app.open(TRAINS_ANYWHERE, { view: "runs" }));
  const element = el(
    "section.card.padded.column.launch",
    {},
    el("div.toolbar", {}, el("h3", {}, "Run"), plans.guard(facts)),
    el(
      "div.toolbar",
      {},
      plans.guard(picker.element),
      el("label.inline", {}, "Steps", steps),
      plans.action(".primary", "Rehearse", rehearse, { title: "Real ranks and real messages, with a sleep in place of each job" }),
      plans.action("", "Train", train, { title: "Train the model, with the options below", refusal: needsModel }),
      el("label.inline", { title: "When training, check the gradients against one process" }, verify, "Verify"),
    ),
    el("div.toolbar", {}, name, el("span.grow", {}, plans.guard(expected)), tiny),
  );
  return { element, options: options.element, refusal, refresh };
}
