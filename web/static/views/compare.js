// Which schedule to pick, and how each one's step looks.

import { addressOf, listed } from "../address.js";
import { Comparison } from "../comparison.js";
import { button } from "../dom.js";
import { downloadMenu } from "../downloads.js";
import { planPicker } from "../plans.js";
import { isAuto, sizeOf, withValue, withValues } from "../scenario.js";
import { requestView } from "../service.js";

const PREVIEW_SIZE = 2000;

export function compareView(app) {
  const { plans } = app;
  const fetchChart = (of, window, signal) => requestView("timeline", of.scenario, window, signal, plans.storedId(of));
  const picker = planPicker(app);
  const applyRemedy = () => app.open(withValues(app.state.scenario, plans.summary.remedy.changes));
  const remedy = button("", "Make it fit", applyRemedy);
  const run = button(".primary", "Run", () => location.assign(addressOf({ ...app.state, view: "runs" })));
  const comparison = new Comparison({
    actions: [remedy, picker.element, downloadMenu(app), run],
    onToggle: (schedules) => app.update({ show: schedules.join(",") }),
    fetchWindow: (...question) => app.attempt(fetchChart(...question)),
  });

  /** Simulating one schedule takes a twentieth of the time that all of them take. */
  async function preview({ scenario }, signal) {
    if (plans.areOf(scenario) || !(sizeOf(scenario) >= PREVIEW_SIZE)) return;
    const quick = isAuto(scenario) ? withValue(scenario, "schedule", undefined) : scenario;
    await comparison.preview(await fetchChart({ scenario: quick }, {}, signal));
  }

  async function refresh(state, signal) {
    await preview(state, signal);
    await plans.load(state, signal);
    const { summary } = plans;
    const shown = (listed(state.show) ?? summary.shownAtFirst).filter((schedule) => plans.row(schedule));
    const missing = shown.filter((schedule) => !summary.charts.some(({ title }) => title === schedule));
    summary.charts.push(...(await Promise.all(missing.map((schedule) => fetchChart(plans.row(schedule), {}, signal)))));
    picker.show();
    remedy.hidden = !summary.remedy;
    remedy.title = summary.remedy?.text ?? "";
    await comparison.show(summary, summary.charts, shown);
  }

  return { title: "Compare", element: comparison.element, refresh };
}
