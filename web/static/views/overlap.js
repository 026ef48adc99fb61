// How a backward's tensor-parallel collectives hide under the next forward.

import { button, el, fill } from "../dom.js";
import { withValue } from "../scenario.js";
import { remembering } from "../service.js";
import { Stack } from "../stack.js";
import { figureColumn, table } from "../table.js";
import { Verdict } from "../verdict.js";

export function overlapView(app) {
  const fetchOverlap = remembering("overlap");
  const [verdict, policies, stack] = [new Verdict(), el("section.card"), new Stack({ ofJobs: false })];
  const use = ({ policy }) => app.open(withValue(app.state.scenario, "tp_overlap", policy));
  const columns = [
    { title: "Overlap", cell: (row) => el("span.name", {}, row.title) },
    figureColumn("Pair", "pair", "One backward and the next forward"),
    figureColumn("Hidden", "hidden", "The time saved, over the time that the collectives take"),
    figureColumn("Cuts", "cuts"),
    figureColumn("Step", "step"),
    { title: "", kind: "wide", cell: (row) => button(".link", `Compare with tp_overlap: ${row.policy}`, () => use(row)) },
  ];
  let shown = null;

  async function refresh({ scenario }, signal) {
    const reply = await fetchOverlap(scenario, {}, signal);
    if (reply === shown) return;
    shown = reply;
    verdict.show(reply);
    fill(policies, table(columns, reply.rows, (row) => ({ class: row.is_best && "best" })));
    stack.show(reply.charts);
    await stack.zoom([0, reply.first_look_ms]);
  }

  return { title: "Overlap", element: el("div.column", {}, verdict.element, policies, stack.element), refresh };
}
