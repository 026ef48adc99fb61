// What can be done with a run as it stands. Each button holds the run that it was made for.

import { button, el } from "../dom.js";
import { save } from "../save.js";
import { request } from "../service.js";
import { storedToken } from "../token.js";
import { startRun } from "./launch.js";
import { hasEnded, pathOf } from "./run-facts.js";

const MORE_STEPS = 10;

/** `reached` is the last step that the run reported. */
export function runActions(app, run, reached) {
  const path = pathOf(run.id);
  const action = (text, act, title) =>
    button("", text, async ({ currentTarget: element }) => {
      element.disabled = true;
      await app.attempt(act());
      element.disabled = false;
    }, { title });
  if (!hasEnded(run)) return [action("Cancel", () => request(`${path}/cancel`, { json: {} }))];

  const goOn = (changes) => startRun(app, { ...run.request, verify: false, resume: run.id, ...changes });
  const steps = el("input.narrow", { inputmode: "numeric", value: run.steps > reached ? run.steps : reached + MORE_STEPS });
  const resume = action("Resume", () => goOn({ steps: steps.value }), "Go on from its last checkpoint, as a new run");

  async function download() {
    const name = `model-${run.id}.tar`;
    // A plain link streams to disk, but cannot carry the token.
    if (storedToken()) save(await (await request(`${path}/model`)).blob(), name);
    else el("a", { href: `${path}/model`, download: name }).click();
  }

  async function remove() {
    if (!confirm(`Delete ${run.name ?? `run ${run.id}`}, with its checkpoints and its model?`)) return;
    await request(path, { method: "DELETE" });
    app.update({ run: undefined });
  }

  const canExport = run.has_checkpoint && !run.has_model && run.status === "succeeded";
  return [
    run.has_checkpoint && el("span.toolbar.resume", {}, resume, el("label.inline", {}, "to step", steps)),
    canExport && action("Export the model", () => goOn({ steps: run.steps, export: true }), "As a new run, from its last checkpoint"),
    run.has_model && action("Download the model", download, "A Hugging Face folder, as a tar archive"),
    action("Delete", remove),
  ];
}
