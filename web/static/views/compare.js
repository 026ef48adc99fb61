// Which schedule to pick, and how each one's step looks.

import { listed } from "../address.js";
import { Comparison } from "../comparison.js";
import { el } from "../dom.js";
import { downloadMenu } from "../downloads.js";
import { planPicker } from "../plans.js";
import { isAuto, sizeOf, withValue } from "../scenario.js";
import { requestView } from "../service.js";
import { pinButton } from "./diff.js";

const PREVIEW_SIZE = 2000;

export function compareView(app) {
  const { plans } = app;
  const fetchChart = (of, window, signal) => requestView("timeline", of.scenario, window, signal, of.plan_id);
  const picker = planPicker(app);
  const remedy = plans.action("", "Make it fit", (reply) => app.edit(reply.remedy.changes));
  const run = plans.action(".primary", "Run", () => app.go({ view: "runs" }));
  const comparison = new Comparison({
    actions: [remedy, picker.element, pinButton(app), downloadMenu(app), run],
    onToggle: (schedules) => app.update({ show: schedules.join(","), best: plans.current.rows[0].schedule }),
    fetchWindow: (...question) => app.attempt(fetchChart(...question)),
  });
  const element = el("div.column", {}, plans.guard(comparison.element));

  /** One schedule takes a twentieth of the time of all, so it is drawn meanwhile. Returns its chart. */
  async function preview({ scenario, for: framework }, signal) {
    if (plans.current || framework || !(sizeOf(scenario) >= PREVIEW_SIZE)) return null;
    const quick = isAuto(scenario) ? withValue(scenario, "schedule", undefined) : scenario;
    // If it fails, so does the comparison, which says why.
    const chart = await fetchChart({ scenario: quick }, {}, signal).catch(() => null);
    if (chart && !plans.current && !signal.aborted) await comparison.preview(chart);
    return isAuto(scenario) ? null : chart;
  }

  /** Returns the ticked schedules. Ticks outlast an edit, but never hide a new winner. */
  function ticked({ show, best }, reply) {
    const winner = reply.rows[0].schedule;
    const names = listed(show) ?? [...reply.shown, plans.chosen(reply).schedule];
    return best && best !== winner ? [...names, winner] : names;
  }

  async function refresh(state, signal) {
    comparison.endPreview();
    const previewed = preview(state, signal);
    const reply = await plans.load(signal).catch(async (error) => {
      await previewed;
      if (!signal.aborted) comparison.endPreview();
      throw error;
    });
    const [shown, chosen] = [ticked(state, reply), plans.chosen(reply)];
    const lacking = () => reply.rows.filter(({ schedule }) => shown.includes(schedule) && !reply.charts.some(({ title }) => title === schedule));
    const early = await previewed;
    signal.throwIfAborted();
    if (lacking().some(({ schedule }) => schedule === early?.title)) reply.charts.push(early);
    const missing = Promise.all(lacking().map((row) => fetchChart(row, {}, signal)));
    picker.show(reply);
    remedy.hidden = !reply.remedy;
    const drawn = comparison.show(reply, reply.charts, shown, chosen);
    app.drawn(element); // The table is current, and does not wait for its timelines.
    const [charts] = await Promise.all([missing, drawn]);
    signal.throwIfAborted();
    reply.charts.push(...charts);
    if (charts.length) await comparison.show(reply, reply.charts, shown, chosen);
  }

  return { title: "Compare", element, refresh };
}
