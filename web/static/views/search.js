// The best layouts for a number of GPUs. A click on one opens it.

import { listed } from "../address.js";
import { button, el, fill, option } from "../dom.js";
import { Plot } from "../plot.js";
import { Result } from "../result.js";
import { requestView } from "../service.js";
import { figureColumn, fitBadge, resultColumns, table } from "../table.js";
import { Verdict } from "../verdict.js";

const KEEPABLE = {
  pp: "pp",
  tp: "tp",
  dp: "dp",
  cp: "cp",
  ep: "ep",
  schedule: "schedule",
  layer_split: "split",
  micro_batch_size: "micro-batch size",
  recompute: "recompute",
  switches: "switches",
};
const GROUPS = {
  tight: "Faster, but tight: it may run out of memory",
  frontier: "If memory is tighter: each is the fastest that needs 10% less than the one before",
};
const TIE = "Closer to the best than the prediction's error";

export function searchView(app) {
  const search = new Result(
    app,
    ({ scenario, gpus, for: runs_on, keep }) => [scenario, { gpus, runs_on, keep: listed(keep) }],
    (question, signal) => requestView("search", ...question, signal),
  );
  let shown = null;
  // The question stays in the URL, so that the Search tab asks it again.
  const open = ({ scenario }) => app.open(scenario, { gpus: app.state.gpus, for: app.state.for, keep: app.state.keep });
  const plot = new Plot({ events: { plotly_click: ({ points }) => open(shown.rows[points[0].customdata]) } });
  const [verdict, results, misses] = [new Verdict(), el("section.card.ranking"), el("section.card.near-misses")];

  const oninput = () => app.type({ gpus: gpus.value.trim() || undefined });
  const gpus = el("input.narrow", { inputmode: "numeric", autocomplete: "off", name: "gpus", oninput });
  const frameworks = Object.keys(app.choices.frameworks).map((name) => option(name));
  const framework = el("select", { onchange: () => app.update({ for: framework.value || undefined }) }, option("", "Pipeloom"), frameworks);
  const onchange = () => app.update({ keep: keep.filter((box) => box.checked).map((box) => box.value).join(",") || undefined });
  const keep = Object.keys(KEEPABLE).map((value) => el("input", { type: "checkbox", value, onchange }));
  const controls = el(
    "div.toolbar.controls",
    {},
    el("label.inline", {}, "GPUs", gpus),
    el("label.inline", {}, "Runs on", framework),
    el("span.muted", {}, "Keep the panel's"),
    keep.map((box) => el("label.inline", {}, box, KEEPABLE[box.value])),
  );

  function showQuestion(state) {
    const { pp = 1, tp = 1, cp = 1, dp = 1 } = state.scenario;
    if (gpus.value.trim() !== (state.gpus ?? "")) gpus.value = state.gpus ?? "";
    gpus.placeholder = pp * tp * cp * dp || "";
    framework.value = state.for ?? "";
    for (const box of keep) box.checked = listed(state.keep)?.includes(box.value);
  }

  function showPlans(rows) {
    const columns = [
      { title: "#", kind: "mark", cell: (row) => [row.mark, row.tie && el("abbr", { title: TIE }, " =")] },
      { title: "Plan", kind: "wide", cell: (row) => [button(".link", row.label), el("div.hint", {}, row.switches)] },
      { title: "Batch", help: "Micro-batches × their size", kind: "number", cell: (row) => row.batch },
      ...resultColumns(),
    ];
    const clickable = (row) => ({ class: `opens ${row === rows[0] && row.fits ? "best" : ""}`, title: row.why_lost, onclick: () => open(row) });
    const ties = rows.some(({ tie }) => tie) && el("div.table-foot.muted", {}, `= ${TIE}: measure before you rule it out.`);
    fill(results, table(columns, rows, clickable, (row) => GROUPS[row.group]), ties);
  }

  function showMisses(rows) {
    const columns = [
      { title: "Near misses: one change to the best", cell: (row) => button(".link", row.label) },
      figureColumn("Step", "step"),
      figureColumn("vs first", "against_best"),
      { title: "Peak", kind: "number", cell: (row) => [row.figures.peak, fitBadge(row.fit)] },
      { title: "Why it lost", kind: "wide muted", cell: (row) => row.reason },
    ];
    fill(misses, table(columns, rows, (row) => ({ class: "opens", onclick: () => open(row) }))).hidden = !rows.length;
  }

  async function refresh({ scenario }, signal) {
    const reply = await search.load(signal);
    // Only a model with experts has an `ep` to keep.
    const ep = keep.find((box) => box.value === "ep");
    ep.parentElement.hidden = !ep.checked && !scenario.ep && !reply.has_experts;
    if (reply === shown) return;
    shown = reply;
    verdict.show(reply);
    showPlans(reply.rows);
    showMisses(reply.near_misses);
    await plot.draw(reply.figure);
  }

  app.addEventListener("change", () => showQuestion(app.state));
  const caption = el("p.hint", {}, "Each plan on the line is the fastest that needs clearly less memory. Hover to name a plan, and click to open it.");
  const frontier = el("section.card.padded", {}, plot.element, caption);
  const result = search.guard(el("div.column", {}, verdict.element, results, frontier, misses));
  return { title: "Search", element: el("div.column", {}, controls, result), refresh };
}
