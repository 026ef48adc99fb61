// Where the winner changes, over the micro-batches, the speed of the links, cp or ep.

import { button, el, fill } from "../dom.js";
import { Plot } from "../plot.js";
import { Result } from "../result.js";
import { requestView } from "../service.js";
import { figureColumn, fitBadge, table } from "../table.js";
import { Verdict } from "../verdict.js";

const AXES = { micro_batches: "Micro-batches", link: "Link speed", cp: "Context parallelism", ep: "Expert parallelism" };

export function sweepView(app) {
  const sweep = new Result(
    app,
    ({ scenario, over, for: runs_on }) => [scenario, { over, runs_on }],
    (question, signal) => requestView("sweep", ...question, signal),
  );
  let shown = null;
  const open = ({ changes }) => app.edit(changes, { view: "compare", plan: undefined });
  const plot = new Plot({ events: { plotly_click: ({ points }) => open(shown.rows[points[0].x]) } });
  const [verdict, winners] = [new Verdict(), el("section.card")];
  const axes = Object.entries(AXES).map(([over, title]) => button("", title, () => app.update({ over }), { value: over }));

  async function refresh({ scenario, over = "micro_batches" }, signal) {
    for (const axis of axes) axis.setAttribute("aria-pressed", axis.value === over);
    // An axis is offered where the panel has its field.
    app.form.load(signal).then(({ applying = [] }) => {
      const lacks = { cp: !scenario.model || scenario.costs, ep: !applying.includes("ep") };
      for (const axis of axes) axis.hidden = Boolean(lacks[axis.value]) && axis.value !== over;
    }, () => {});
    const reply = await sweep.load(signal);
    if (reply === shown) return;
    const { title, baseline, rows, figure } = (shown = reply);
    const columns = [
      { title, kind: "number", cell: (row) => button(".link", row.figures.value) },
      { title: "Winner", cell: (row) => [row.figures.winner, row.fit === "tight" && fitBadge(row.fit)] },
      figureColumn("Step", "step"),
      figureColumn(`Saved over ${baseline}`, "gain"),
      { title: "Runner-up", kind: "wide", cell: (row) => row.figures.runner_up },
    ];
    verdict.show(reply);
    fill(winners, table(columns, rows, (row) => ({ class: "opens", onclick: () => open(row) })));
    await plot.draw(figure);
  }

  const controls = el("div.toolbar.controls", {}, "Sweep over", el("div.joined", {}, axes));
  const caption = el("p.hint", {}, "Grey lines never win, and a hollow marker does not fit in memory. Click a point to compare the schedules there.");
  const curves = el("section.card.padded", {}, plot.element, caption);
  return { title: "Sweep", element: el("div.column", {}, controls, sweep.guard(el("div.column", {}, verdict.element, curves, winners))), refresh };
}
