// Which schedule to pick, and how each one's step looks.

import { listed } from "../address.js";
import { Comparison } from "../comparison.js";
import { el } from "../dom.js";
import { downloadMenu } from "../downloads.js";
import { planPicker } from "../plans.js";
import { isAuto, sizeOf, withValue } from "../scenario.js";
import { requestView } from "../service.js";

const PREVIEW_SIZE = 2000;

export function compareView(app) {
  const { plans } = app;
  const fetchChart = (of, window, signal) => requestView("timeline", of.scenario, window, signal, of.plan_id);
  const picker = planPicker(app);
  const remedy = plans.action("", "Make it fit", (reply) => app.edit(reply.remedy.changes));
  const run = plans.action(".primary", "Run", () => app.go({ view: "runs" }));
  const comparison = new Comparison({
    actions: [remedy, picker.element, downloadMenu(app), run],
    onToggle: (schedules) => app.update({ show: schedules.join(",") }),
    fetchWindow: (...question) => app.attempt(fetchChart(...question)),
  });

  /** Simulating one schedule takes a twentieth of the time that all of them take. */
  async function preview({ scenario }, signal) {
    if (plans.current || !(sizeOf(scenario) >= PREVIEW_SIZE)) return;
    const quick = isAuto(scenario) ? withValue(scenario, "schedule", undefined) : scenario;
    await comparison.preview(await fetchChart({ scenario: quick }, {}, signal));
  }

  async function refresh(state, signal) {
    await preview(state, signal);
    const summary = await plans.load(signal);
    const rowOf = (name) => summary.rows.find(({ schedule }) => schedule === name);
    const shown = (listed(state.show) ?? summary.shownAtFirst).filter(rowOf);
    const missing = shown.filter((schedule) => !summary.charts.some(({ title }) => title === schedule));
    summary.charts.push(...(await Promise.all(missing.map((schedule) => fetchChart(rowOf(schedule), {}, signal)))));
    picker.show(summary);
    remedy.hidden = !summary.remedy;
    await comparison.show(summary, summary.charts, shown);
  }

  return { title: "Compare", element: el("div.column", {}, plans.guard(comparison.element)), refresh };
}
