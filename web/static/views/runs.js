// Steps that really ran: launch a plan, watch it, or drop a trace from elsewhere.

import { el } from "../dom.js";
import { launcher } from "./launch.js";
import { RunDetail } from "./run.js";
import { runList } from "./run-list.js";
import { traceAnalysis } from "./trace.js";

export function runsView(app) {
  const launch = launcher(app);
  const trace = traceAnalysis(app);
  const detail = new RunDetail(app);
  // Without a run in the URL, the newest is shown. It then stays, so that its buttons keep their run.
  const list = runList(app, (runs) => {
    const id = app.state.run ?? (runs.find((run) => run.id === detail.id) ?? runs[0])?.id;
    detail.watch(id);
    return id;
  });

  async function refresh(state, signal) {
    if (state.run) detail.watch(state.run);
    await list.keepListing(signal);
    await launch.refresh(signal);
  }

  const top = el("div.run-top", {}, launch.element, trace.dropZone);
  const element = el("div.column", {}, top, launch.options, launch.refusal, trace.element, list.element, detail.element);
  return { title: "Runs", element, refresh };
}
