// Starts the chosen plan on the service's machine.

import { button, el, fill, prose } from "../dom.js";
import { downloadMenu } from "../downloads.js";
import { planPicker, storedPlan } from "../plans.js";
import { requestJson } from "../service.js";

const TRAINS_ANYWHERE = { model: "tiny", device: "cpu", pp: 2, micro_batches: 8 };

export function launcher(app) {
  const picker = planPicker(app);
  const facts = el("span.muted");
  const steps = el("input.narrow", { type: "number", min: 1, value: 10, name: "steps" });
  const verify = el("input", { type: "checkbox" });
  const refusal = el("section.card.padded.column.refusal", { role: "alert", hidden: true });
  const downloads = downloadMenu(app);
  const rehearse = app.plans.action(".primary", "Rehearse", (reply) => start(reply, { rehearse: true }), {
    title: "Real ranks and real messages, with a sleep in place of each job",
  });
  const train = app.plans.action("", "Train", (reply) => start(reply, { verify: verify.checked }), {
    title: "Train the model on seeded tokens",
    refusal: (reply) => !app.plans.chosen(reply).scenario.model && "Training needs a model",
  });

  async function start(reply, settings) {
    try {
      const plan_id = await storedPlan(app.plans.chosen(reply));
      const run = await requestJson("v1/runs", { json: { plan_id, steps: steps.value, ...settings } });
      app.update({ run: run.id });
    } catch ({ message, commands = {} }) {
      const elsewhere = Object.entries(commands).flatMap(([name, text]) => [el("h3", {}, name), el("pre", {}, text)]);
      // The rest of that message repeats the commands, for those who read it in a script.
      const reason = elsewhere.length ? `${message.split(". ")[0]}. Download the plan, and start it elsewhere:` : message;
      const head = el("div.toolbar", {}, el("p.bad.grow", {}, prose(reason)), elsewhere.length > 0 && downloads);
      fill(refusal, head, elsewhere).hidden = false;
    }
  }

  function show(reply) {
    picker.show(reply);
    facts.textContent = reply.facts.join(" · ");
    refusal.hidden = true;
  }

  const tiny = button(".link", "Try a tiny model", () => app.open(TRAINS_ANYWHERE, { view: "runs" }));
  const checks = { title: "When training, check the gradients against one process" };
  const element = el(
    "section.card.padded.column",
    {},
    el("div.toolbar", {}, el("h3", {}, "Run here"), facts),
    el(
      "div.toolbar",
      {},
      app.plans.guard(picker.element),
      el("label.inline", {}, "Steps", steps),
      rehearse,
      train,
      el("label.inline.grow", checks, verify, "Verify"),
      tiny,
    ),
  );
  return { element, refusal, show };
}
