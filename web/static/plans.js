// The current scenario's plans, one per schedule. The user picks one to download or to run.

import { listed } from "./address.js";
import { el, fill, option } from "./dom.js";
import { requestView } from "./service.js";

export class Plans {
  summary = null; // The last good comparison, with the charts fetched so far.
  #question = null;

  async load({ scenario, show }, signal) {
    if (this.areOf(scenario)) return;
    this.summary = await requestView("compare", scenario, { show: listed(show) }, signal);
    this.summary.shownAtFirst = this.summary.charts.map(({ title }) => title);
    this.#question = JSON.stringify(scenario);
  }

  areOf(scenario) {
    return JSON.stringify(scenario) === this.#question;
  }

  row(schedule) {
    return this.summary.rows.find((row) => row.schedule === schedule);
  }

  /** Returns the row of the user's pick, or else the best. */
  chosen({ plan }) {
    return this.row(plan) ?? this.summary.rows[0];
  }
}

/** A menu of the plans. `show()` brings it up to date. */
export function planPicker(app) {
  const onchange = () => app.update({ plan: select.selectedIndex ? select.value : undefined });
  const select = el("select", { "aria-label": "Plan", title: "The plan to study, download or run", onchange });
  const show = () => {
    fill(select, app.plans.summary.rows.map(({ schedule }) => option(schedule)));
    select.value = app.plans.chosen(app.state).schedule;
  };
  return { element: select, show };
}
