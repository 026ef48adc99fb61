// The current scenario's plans, one per schedule. The user picks one to download or to run.

import { listed } from "./address.js";
import { el, fill, option } from "./dom.js";
import { isAuto } from "./scenario.js";
import { requestJson, requestView } from "./service.js";

/** Returns the new plan's id. */
export async function storePlan(scenario, signal) {
  return (await requestJson("v1/plans", { json: scenario, signal })).id;
}

export class Plans {
  summary = null; // The last good comparison, with the charts fetched so far.
  #question = null;
  #autoId; // Two solves may differ, so Auto's plan is stored once, and then drawn, saved and run.

  async load({ scenario, show }, signal) {
    if (this.areOf(scenario)) return;
    // If Auto cannot make a plan, the comparison says why.
    const autoId = isAuto(scenario) ? await storePlan(scenario, signal).catch(() => undefined) : undefined;
    this.summary = await requestView("compare", scenario, { show: listed(show) }, signal, autoId);
    this.#autoId = autoId;
    this.summary.shownAtFirst = this.summary.charts.map(({ title }) => title);
    this.#question = JSON.stringify(scenario);
  }

  /** Returns the id of a row's or a chart's plan, if it is stored. */
  storedId({ scenario }) {
    return isAuto(scenario) ? this.#autoId : undefined;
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
