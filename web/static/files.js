// Uploads files to the service, where scenarios and runs refer to them by name.

import { el, fill, prose } from "./dom.js";
import { dropZone } from "./drop.js";
import { Problem, requestJson } from "./service.js";

const MOST_LISTED = 500;
const SNIFFED_BYTES = 1 << 16;
// A schedule's CSV gives these itself.
const SHAPE_KEYS = ["pp", "virtual_stages", "micro_batches", "global_batch_size", "layer_split"];

/** What a file can be used as: `use(app, names)` changes the state, as a step that Back undoes. */
export const USES = {
  scenario: { title: "Scenario", use: (app, [name]) => app.go({ view: "files", import: name, approximate: undefined, calibrate: undefined }) },
  model: { title: "Model", use: (app, [model]) => app.edit({ model, costs: null }) },
  device: { title: "Device", use: (app, [device]) => app.edit({ device }) },
  framework: { title: "Framework", use: (app, [framework]) => app.edit({ framework }) },
  schedule: {
    title: "Schedule",
    use: (app, [schedule]) =>
      app.edit({ ...Object.fromEntries(SHAPE_KEYS.map((key) => [key, null])), schedule }, { plan: schedule }),
  },
  runs: { title: "Measured runs", use: (app, names) => app.go({ view: "files", calibrate: JSON.stringify(names), import: undefined }) },
};

/** Returns the name that the file got. A name never changes its content, or results would go wrong unseen. */
export async function upload(file) {
  const [, stem, ending = ""] = file.name.replace(/^\.+/, "").match(/^(.*?)(\.[^.]*)?$/s);
  for (let copy = 1; ; copy++) {
    const name = `${stem}${copy > 1 ? `-${copy}` : ""}${ending}`;
    const headers = { "Content-Type": "application/octet-stream" };
    try {
      return (await requestJson(`v1/files?${new URLSearchParams({ name })}`, { body: file, headers })).name;
    } catch (error) {
      if (error.status !== 409 || copy === MOST_LISTED) throw error;
    }
  }
}

export async function listFiles(signal) {
  return (await requestJson(`v1/files?limit=${MOST_LISTED}`, { signal })).items;
}

/** A file's refusal is part of its result, and no fault of the panel's scenario. */
export function unlessRefused(reply) {
  return reply.catch((error) => ([404, 413, 422].includes(error.status) ? { refusal: error.message } : Promise.reject(error)));
}

/** A place to drop any of `USES`. The Files view can use a file otherwise than it is taken here. */
export function fileDrop(app, text = "Drop a config.json, a Megatron script, a device…", name = "file") {
  const status = el("p", { role: "status" });
  const say = (kind, ...words) => (fill(status, ...words).className = kind);
  async function onFiles(files) {
    say("hint", "Uploading…");
    try {
      const kinds = await Promise.all(files.map(kindOf));
      if (files.length > 1 && kinds.some((kind) => kind !== "runs")) {
        throw new Problem({ detail: "Drop one file at a time. Only measured runs go together." });
      }
      USES[kinds[0]].use(app, await Promise.all(files.map(upload)));
      say("");
    } catch (error) {
      say("field-problem", prose(error.message));
    }
  }
  app.addEventListener("change", () => status.matches(".field-problem") && say(""));
  return el("div.file-drop", {}, dropZone(text, onFiles, { name, multiple: true }), status);
}

async function kindOf(file) {
  const text = await file.slice(0, SNIFFED_BYTES).text();
  const hasKey = (keys) => new RegExp(`(^|[\\s{,])["']?(${keys})["']?\\s*[:=]`).test(text);
  if (/\.csv$/i.test(file.name)) return "schedule";
  if (/\.jsonl$/i.test(file.name) || /measured_(step_ms|peak)|out_of_memory|elapsed time per iteration/.test(text)) return "runs";
  if (!/\.(json|ya?ml|toml)$/i.test(file.name) || hasKey("model|costs|pp|scenario|programs")) return "scenario";
  if (hasKey("model_type")) return "model";
  return hasKey("base|\\w*tflops|intra_node_gb_s|\\w+_efficiency") ? "device" : "scenario";
}
