// The best layouts for a number of GPUs. A click on one opens it.

import { listed } from "../address.js";
import { button, el, fill, option } from "../dom.js";
import { Plot } from "../plot.js";
import { Result } from "../result.js";
import { requestView } from "../service.js";
import { resultColumns, table } from "../table.js";
import { Verdict } from "../verdict.js";

const KEEPABLE = {
  pp: "pp",
  tp: "tp",
  dp: "dp",
  schedule: "schedule",
  micro_batch_size: "micro-batch size",
  recompute: "recompute",
  switches: "switches",
};

export function searchView(app) {
  const search = new Result(
    app,
    ({ scenario, gpus, framework, keep }) => [scenario, { gpus, framework, keep: listed(keep) }],
    (question, signal) => requestView("search", ...question, signal),
  );
  let shown = null;
  const open = ({ scenario, schedule }) => app.open(scenario, { plan: schedule });
  const plot = new Plot({ events: { plotly_click: ({ points }) => open(shown.rows[points[0].customdata]) } });
  const [verdict, results] = [new Verdict(), el("section.card")];

  const onchange = () =>
    app.update({
      gpus: gpus.value || undefined,
      framework: framework.value || undefined,
      keep: keep.filter((box) => box.checked).map((box) => box.value).join(",") || undefined,
    });
  const gpus = el("input.narrow", { type: "number", min: 1, name: "gpus", onchange });
  const frameworks = app.choices.frameworks.map((name) => option(name));
  const framework = el("select", { onchange }, option("", "Pipeloom"), frameworks);
  const keep = Object.keys(KEEPABLE).map((value) => el("input", { type: "checkbox", value, onchange }));
  const controls = el(
    "div.toolbar.controls",
    {},
    el("label.inline", {}, "GPUs", gpus),
    el("label.inline", {}, "Runs on", framework),
    el("span.muted", {}, "Keep the panel's"),
    keep.map((box) => el("label.inline", {}, box, KEEPABLE[box.value])),
  );

  async function refresh(state, signal) {
    const options = { gpus: state.gpus, framework: state.framework, keep: listed(state.keep) };
    const { pp = 1, tp = 1, cp = 1, dp = 1 } = state.scenario;
    Object.assign(gpus, { value: options.gpus ?? "", placeholder: pp * tp * cp * dp || "" });
    framework.value = options.framework ?? "";
    for (const box of keep) box.checked = options.keep?.includes(box.value);
    const reply = await search.load(signal);
    if (reply === shown) return;
    const { rows, figure } = (shown = reply);
    const columns = [
      { title: "#", kind: "number", cell: (row) => `${rows.indexOf(row) + 1}` },
      { title: "Plan", cell: (row) => button(".link", row.label) },
      { title: "Batch", help: "Micro-batches × their size", kind: "number", cell: (row) => row.batch },
      { title: "Switches", kind: "wide muted", cell: (row) => row.switches },
      ...resultColumns(),
    ];
    const clickable = (row) => ({
      class: `opens ${row === rows[0] && row.fits ? "best" : ""}`,
      title: row.why_lost,
      onclick: () => open(row),
    });
    verdict.show(reply);
    fill(results, table(columns, rows, clickable));
    await plot.draw(figure);
  }

  const caption = el("p.hint", {}, "Each plan on the line is the fastest that needs clearly less memory. Click a plan to open it.");
  const frontier = el("section.card.padded", {}, plot.element, caption);
  return { title: "Search", element: el("div.column", {}, controls, search.guard(el("div.column", {}, verdict.element, frontier, results))), refresh };
}
