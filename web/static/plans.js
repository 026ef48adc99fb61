// The current scenario's plans, one per schedule. The user picks one to download or to run.

import { listed } from "./address.js";
import { el, fill, option } from "./dom.js";
import { Result } from "./result.js";
import { isAuto } from "./scenario.js";
import { requestJson, requestView } from "./service.js";

/** The comparison of the schedules. Its reply is {rows, charts, verdict, ...}. */
export class Plans extends Result {
  #app;

  constructor(app) {
    super(
      app,
      ({ scenario }) => ({ scenario }),
      // `show` only saves the round trips for those charts, so it is no input.
      (inputs, signal) => compare(inputs, listed(app.state.show), signal),
    );
    this.#app = app;
  }

  /** Returns the row of the user's pick in `reply`, or else the best. */
  chosen({ rows }) {
    return rows.find(({ schedule }) => schedule === this.#app.state.plan) ?? rows[0];
  }
}

/** Returns the id of a row's plan, which is stored first if need be. */
export async function storedPlan({ plan_id, scenario }, signal) {
  return plan_id ?? (await requestJson("v1/plans", { json: scenario, signal })).id;
}

/** A menu of the plans. `show(reply)` brings it up to date. */
export function planPicker(app) {
  const onchange = () => app.update({ plan: select.selectedIndex ? select.value : undefined });
  const select = el("select", { "aria-label": "Plan", title: "The plan to study, download or run", onchange });
  const show = (reply) => {
    fill(select, reply.rows.map(({ schedule }) => option(schedule)));
    select.value = app.plans.chosen(reply).schedule;
  };
  return { element: select, show };
}

/** Two solves may differ, so Auto's plan is stored once, and then drawn, saved and run. */
async function compare({ scenario }, show, signal) {
  // If Auto cannot make a plan, the comparison says why.
  const unlessRefused = (error) => (error.status === 422 ? undefined : Promise.reject(error));
  const autoId = isAuto(scenario) ? await storedPlan({ scenario }, signal).catch(unlessRefused) : undefined;
  const reply = await requestView("compare", scenario, { show }, signal, autoId);
  for (const each of [...reply.rows, ...reply.charts]) if (isAuto(each.scenario)) each.plan_id = autoId;
  return { ...reply, shownAtFirst: reply.charts.map(({ title }) => title) };
}
