// Files from elsewhere: importing a scenario, calibrating with measured runs, and what is uploaded.

import { button, el, fill, option, prose } from "../dom.js";
import { USES, fileDrop, listFiles, unlessRefused } from "../files.js";
import { bytes, moment, typed } from "../format.js";
import { Result } from "../result.js";
import { request, requestJson } from "../service.js";
import { table } from "../table.js";
import { calibration } from "./calibration.js";

const DROP_TEXT = [
  "A Megatron script, a torchtitan config, a scenario or a plan · a model's config.json · a device file",
  "A schedule CSV · measured runs (JSON Lines or Megatron logs) to calibrate with",
];

export function filesView(app) {
  const parts = [importing(app), calibration(app)];
  const list = el("section.card.file-list");

  function showList(files) {
    const useAs = ({ name }) => {
      const onchange = ({ target }) => {
        USES[target.value].use(app, [name]);
        target.value = "";
      };
      const uses = Object.entries(USES).map(([kind, { title }]) => option(kind, title));
      return el("select", { "aria-label": `Use ${name} as`, onchange }, option("", "Use as…"), uses);
    };
    const columns = [
      { title: "Uploaded file", kind: "wide", cell: ({ name }) => name },
      { title: "Size", kind: "number", cell: (file) => bytes(file.bytes) },
      { title: "Uploaded", cell: (file) => moment(file.created_at) },
      { title: "Use", cell: useAs },
      { title: "Delete", cell: ({ name }) => button(".link", "Delete", () => app.attempt(remove(name)), { "aria-label": `Delete ${name}` }) },
    ];
    fill(list, files.length ? table(columns, files) : el("p.empty", {}, "No files yet."));
  }

  async function remove(name) {
    if (!confirm(`Delete ${name} from the service? Links that name it will stop working.`)) return;
    await request(`v1/files/${encodeURIComponent(name)}`, { method: "DELETE" });
    location.reload(); // Results made from it are kept by its name, which is now free for other content.
  }

  async function refresh(state, signal) {
    showList(await listFiles(signal));
    await Promise.all(parts.map((part) => part.refresh(state, signal)));
  }

  const drop = fileDrop(app, [el("strong", {}, "Drop a file"), ...DROP_TEXT.map((line) => el("span", {}, line))], "files");
  const element = el("div.column.files", {}, drop, parts.map((part) => part.element), list);
  return { title: "Files", element, refresh, appliesTo: () => true };
}

/** Shows what the importer read in a file, and its notes, before the panel takes it. */
function importing(app) {
  const imported = new Result(
    app,
    (state) => ({ file: state.import, approximate: Boolean(state.approximate) }),
    (json, signal) => unlessRefused(requestJson("v1/scenarios/from-file", { json, signal })),
  );
  const open = imported.action(".primary", "Open this scenario", ({ scenario }) => app.open(scenario));
  const approximate = button("", "Import what can be priced", () => app.go({ approximate: "true" }));
  const close = button(".quiet", "Close", () => app.go({ import: undefined, approximate: undefined }));
  const [title, body] = [el("h3.grow"), el("div.column.findings")];
  const head = el("div.toolbar", {}, title, open, approximate, close);
  const element = el("section.card.padded.column.import", { hidden: true }, head, imported.guard(body));

  async function refresh(state, signal) {
    element.hidden = !state.import;
    if (element.hidden) return;
    title.textContent = `${state.import}${state.approximate ? ", approximately" : ""}`;
    const { scenario = {}, notes = [], refusal } = await imported.load(signal);
    open.hidden = Boolean(refusal);
    approximate.hidden = !refusal?.includes("approximate") || Boolean(state.approximate);
    const keys = Object.entries(scenario).map(([key, value]) => el("li", {}, el("span.muted", {}, `${key} `), typed(value)));
    fill(
      body,
      refusal ? el("p.bad", { role: "alert" }, prose(refusal)) : el("ul.keys", {}, keys),
      notes.length > 0 && el("ul.notes", { "aria-label": "The importer's notes" }, notes.map((note) => el("li", {}, prose(note)))),
    );
  }

  return { element, refresh };
}
