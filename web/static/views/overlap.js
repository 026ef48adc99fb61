// How a backward's tensor-parallel collectives hide under the next forward.

import { button, el, fill } from "../dom.js";
import { planPicker } from "../plans.js";
import { Result } from "../result.js";
import { requestView } from "../service.js";
import { Stack } from "../stack.js";
import { figureColumn, table } from "../table.js";
import { Verdict } from "../verdict.js";

export function overlapView(app) {
  const overlap = new Result(
    app,
    ({ scenario, plan }) => ({ scenario, plan }),
    async (_, signal) => requestView("overlap", app.plans.chosen(await app.plans.load(signal)).scenario, {}, signal),
  );
  const picker = planPicker(app);
  const [verdict, policies] = [new Verdict(picker.element), el("section.card")];
  const [whole, closeUp] = ["The whole pair", "Close up"].map((title) => new Stack({ title, ofJobs: false }));
  const use = ({ policy }) => app.edit({ tp_overlap: policy }, { view: "compare" });
  const columns = [
    { title: "Overlap", cell: (row) => el("span.name", {}, row.title) },
    figureColumn("Pair", "pair", "One backward and the next forward"),
    figureColumn("Hidden", "hidden", "The time saved, over the time that the collectives take"),
    figureColumn("Cuts", "cuts"),
    figureColumn("Step", "step"),
    { title: "", kind: "wide", cell: (row) => button(".link", `Compare with tp_overlap: ${row.policy}`, () => use(row)) },
  ];
  let shown = null;

  async function refresh(state, signal) {
    const reply = await overlap.load(signal);
    picker.show(await app.plans.load(signal));
    if (reply === shown) return;
    shown = reply;
    verdict.show(reply);
    fill(policies, table(columns, reply.rows, (row) => ({ class: row.is_best && "best" })));
    for (const stack of [whole, closeUp]) stack.show(reply.charts);
    await closeUp.zoom(reply.close_up_ms);
  }

  const element = el("div.column", {}, verdict.element, policies, closeUp.element, whole.element);
  return { title: "Overlap", element: el("div.column", {}, overlap.guard(element)), refresh };
}
