// Generation: how soon and how fast the tokens come, and the timeline.

import { el, fill } from "../dom.js";
import { Result } from "../result.js";
import { requestView } from "../service.js";
import { Stack } from "../stack.js";
import { table } from "../table.js";
import { Verdict } from "../verdict.js";

const RANK_COLUMNS = Object.entries({ rank: "Rank", layers: "Layers", weights: "Weights", cache: "KV cache", peak: "Peak" }).map(
  ([key, title]) => ({ title, kind: "number", cell: (rank) => rank[key] }),
);

export function inferenceView(app) {
  const generation = new Result(
    app,
    ({ scenario }) => scenario,
    async (scenario, signal) => ({ ...(await requestView("inference", scenario, {}, signal)), scenario }),
  );
  let shown = null;
  const better = generation.action("", "Use that size", (reply) => app.edit(reply.better));
  const [verdict, figures, ranks] = [new Verdict(better), el("dl.figures"), el("section.card.ranks")];
  const stack = new Stack({
    fetchWindow: (_, window, signal) => app.attempt(requestView("inference-window", shown.scenario, window, signal)),
  });

  async function refresh(_, signal) {
    const reply = await generation.load(signal);
    if (reply === shown) return;
    shown = reply;
    verdict.show(reply);
    better.hidden = !reply.better;
    const figure = ([title, text]) => el("div.card.padded", {}, el("dt", {}, title), el("dd", {}, text));
    fill(figures, Object.entries(reply.figures).map(figure));
    fill(ranks, table(RANK_COLUMNS, reply.ranks));
    await stack.show([reply.chart]);
  }

  const element = el("div.column.inference", {}, generation.guard(el("div.column", {}, verdict.element, figures, stack.element, ranks)));
  return { title: "Inference", element, refresh, appliesTo: ({ scenario }) => /^inference$/i.test(scenario.mode) };
}
