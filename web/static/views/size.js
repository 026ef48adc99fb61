// How many GPUs the training needs: its days and cost on each count. A click on one opens its plan.

import { button, el, fill } from "../dom.js";
import { Plot } from "../plot.js";
import { Result } from "../result.js";
import { requestView } from "../service.js";
import { resultColumns, table } from "../table.js";
import { Verdict } from "../verdict.js";

const HINT = "A diamond's memory is tight, and a hollow point does not fit. Click a point to open its plan.";

export function sizeView(app) {
  const sizing = new Result(
    app,
    ({ scenario, counts, days, for: runs_on }) => [scenario, { counts, days, runs_on }],
    (question, signal) => requestView("size", ...question, signal),
  );
  let shown = null;
  const open = ({ scenario, schedule }) => app.open(scenario, { plan: schedule, counts: app.state.counts, days: app.state.days, for: app.state.for });
  const plots = [0, 1].map(() => new Plot({ events: { plotly_click: ({ points }) => open(shown.rows[points[0].pointIndex]) } }));
  const [verdict, results] = [new Verdict(), el("section.card")];
  const input = (name, attributes) =>
    el("input", { name, oninput: ({ target }) => app.type({ [name]: target.value.trim() || undefined }), ...attributes });
  const inputs = { counts: input("counts", { placeholder: "the fewest, doubled" }), days: input("days", { class: "narrow", placeholder: "none" }) };

  async function refresh(state, signal) {
    for (const [key, field] of Object.entries(inputs)) if (field.value.trim() !== (state[key] ?? "")) field.value = state[key] ?? "";
    const reply = await sizing.load(signal);
    if (reply === shown) return;
    const { rows, figures } = (shown = reply);
    const columns = [
      { title: "GPUs", kind: "number", cell: (row) => button(".link", row.gpus) },
      { title: "Plan", kind: "wide", cell: (row) => [row.label, el("div.hint", {}, row.switches)] },
      { title: "Batch", help: "Sequences a step", kind: "number", cell: (row) => row.batch },
      ...resultColumns().filter(({ title }) => !["Bubble", "Tokens/s"].includes(title) || !rows[0]?.figures.days),
    ];
    const clickable = (row) => ({ class: `opens ${row.is_answer ? "best" : row.fits ? "" : "unfit"}`, onclick: () => open(row) });
    verdict.show(reply);
    fill(results, table(columns, rows, clickable)).hidden = charts.hidden = !rows.length;
    for (const [index, plot] of plots.entries()) plot.element.hidden = !figures[index];
    await Promise.all(figures.map((figure, index) => plots[index].draw(figure)));
  }

  const controls = el(
    "div.toolbar.controls",
    {},
    el("label.inline", {}, "GPU counts", inputs.counts),
    el("label.inline", {}, "Deadline in days", inputs.days),
    el("span.muted", {}, "Each count gets its own best layout, whatever the panel's is."),
  );
  const charts = el("section.card.padded", {}, el("div.curves", {}, plots.map((plot) => plot.element)), el("p.hint", {}, HINT));
  const element = el("div.column.size", {}, controls, sizing.guard(el("div.column", {}, verdict.element, charts, results)));
  return { title: "Size", element, refresh };
}
