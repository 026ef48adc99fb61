// How a backward's collectives hide under the next forward: the tensor peers', or the experts'.

import { button, el, fill } from "../dom.js";
import { planPicker } from "../plans.js";
import { Result } from "../result.js";
import { requestView } from "../service.js";
import { Stack } from "../stack.js";
import { figureColumn, table } from "../table.js";
import { Verdict } from "../verdict.js";

const TRAFFIC = { experts: "Experts' all-to-alls", tensor: "Tensor and context collectives" };

export function overlapView(app) {
  const { plans } = app;
  const overlap = new Result(
    app,
    ({ scenario, plan, for: runs_on, traffic }) => ({ scenario, plan, options: { runs_on, traffic } }),
    async ({ options }, signal) => {
      const row = plans.chosen(await plans.load(signal));
      return { ...(await requestView("overlap", row.scenario, options, signal)), plan: row.schedule, warning: row.warning };
    },
  );
  const picker = planPicker(app);
  const kinds = Object.entries(TRAFFIC).map(([value, title]) => button("", title, () => app.update({ traffic: value }), { value }));
  const controls = el("div.toolbar.controls", { hidden: true }, "Hide", el("div.joined", {}, kinds));
  const [verdict, policies] = [new Verdict(picker.element), el("section.card")];
  const [whole, closeUp] = ["The whole pair", "Close up"].map((title) => new Stack({ title, ofJobs: false }));
  const use = ({ changes }) => app.edit(changes, { view: "compare", ...plans.pick(overlap.current.plan) });
  const link = (row) => button(".link", `Compare with ${Object.entries(row.changes)[0].join(": ")}`, () => use(row));
  const columns = [
    { title: "Overlap", cell: (row) => el("span.name", {}, row.title) },
    figureColumn("Pair", "pair", "One backward and the next forward"),
    figureColumn("Hidden", "hidden", "The time saved, over the time that the collectives take"),
    figureColumn("Cuts", "cuts"),
    figureColumn("Step", "step"),
    { title: "", kind: "wide", cell: (row) => (row.refusal ? el("span.muted", {}, row.refusal) : link(row)) },
  ];
  let shown = null;

  async function refresh({ traffic = "experts" }, signal) {
    for (const kind of kinds) kind.setAttribute("aria-pressed", kind.value === traffic);
    const reply = await overlap.load(signal);
    picker.show(await plans.load(signal));
    if (reply === shown) return;
    shown = reply;
    controls.hidden = !reply.has_experts;
    verdict.show(reply);
    fill(policies, table(columns, reply.rows, (row) => ({ class: row.is_best && "best" })));
    for (const stack of [whole, closeUp]) stack.show(reply.charts);
    await closeUp.zoom(reply.close_up_ms);
  }

  const result = overlap.guard(el("div.column", {}, verdict.element, policies, closeUp.element, whole.element));
  return { title: "Overlap", element: el("div.column", {}, controls, result), refresh };
}
