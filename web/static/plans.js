// The current scenario's plans, one per schedule. The user picks one to download or to run.

import { listed } from "./address.js";
import { el, fill, option } from "./dom.js";
import { requestView } from "./service.js";

export class Plans {
  summary = null; // The last good comparison, with the charts fetched so far.
  #question = null;

  async load({ scenario, show }, signal) {
    const question = JSON.stringify(scenario);
    if (question === this.#question) return;
    this.summary = await requestView("compare", scenario, { show: listed(show) }, signal);
    this.summary.shownAtFirst = this.summary.charts.map(({ title }) => title);
    this.#question = question;
  }

  row(schedule) {
    return this.summary.rows.find((row) => row.schedule === schedule);
  }

  /** Returns the row of the user's pick, or else the best. */
  chosen({ plan }) {
    return this.row(plan) ?? this.summary.rows[0];
  }

  /** Returns the scenario with its defaults filled in, if that is known. */
  resolved({ scenario }) {
    if (JSON.stringify(scenario) !== this.#question) return {};
    const { micro_batches, micro_batch_size, dp, ...rest } = this.summary.rows[0].scenario;
    const global_batch_size = micro_batches * micro_batch_size * dp;
    return { ...rest, micro_batches, global_batch_size, virtual_stages: undefined };
  }
}

/** A menu of the plans. `show()` brings it up to date. */
export function planPicker(app) {
  const onchange = () => app.update({ plan: select.selectedIndex ? select.value : undefined });
  const select = el("select", { "aria-label": "Plan", title: "The plan to download or run", onchange });
  const show = () => {
    fill(select, app.plans.summary.rows.map(({ schedule }) => option(schedule)));
    select.value = app.plans.chosen(app.state).schedule;
  };
  return { element: select, show };
}
