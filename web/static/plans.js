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
      ({ scenario, for: runs_on }) => ({ scenario, runs_on }),
      // `show` only saves the round trips for those charts, so it is no input.
      (inputs, signal) => compare(inputs, listed(app.state.show), signal),
    );
    this.#app = app;
  }

  /** Returns the row of the user's pick in `reply`, or else of their own schedule, or else the best. */
  chosen({ rows, own }, plan = this.#app.state.plan) {
    const named = (name) => rows.find(({ schedule }) => schedule === name);
    return named(plan) ?? named(own) ?? rows[0];
  }

  /** Returns the changes of state that choose a schedule and draw it. */
  pick(plan) {
    const show = listed(this.#app.state.show);
    return { plan, show: show && [...new Set([...show, plan])].join(",") };
  }
}

/** Returns the id of a row's plan, which is stored first if need be. */
export async function storedPlan({ plan_id, scenario }, signal) {
  return plan_id ?? (await requestJson("v1/plans", { json: scenario, signal })).id;
}

/** A menu of the plans. `show(reply)` brings it up to date. */
export function planPicker(app) {
  const { plans } = app;
  const onchange = () => {
    // Going back to the default choice lets it follow the winner again.
    const isDefault = select.value === plans.chosen(plans.current, null).schedule;
    app.update({ ...plans.pick(select.value), ...(isDefault && { plan: undefined }) });
  };
  const select = el("select", { "aria-label": "Plan", title: "The plan to study, download or run", onchange });
  const show = (reply) => {
    fill(select, reply.rows.map(({ schedule }) => option(schedule)));
    select.value = plans.chosen(reply).schedule;
  };
  return { element: select, show };
}

/** Two solves may differ, so Auto's plan is stored once, and then drawn, saved and run. */
async function compare({ scenario, runs_on }, show, signal) {
  // If Auto cannot make a plan, the comparison says why.
  const unlessRefused = (error) => (error.status === 422 ? undefined : Promise.reject(error));
  const autoId = isAuto(scenario) ? await solve(scenario, runs_on, signal).catch(unlessRefused) : undefined;
  const reply = await requestView("compare", scenario, { show, runs_on }, signal, autoId);
  for (const each of [...reply.rows, ...reply.charts]) if (isAuto(each.scenario)) each.plan_id = autoId;
  return reply;
}

/** Returns the id of Auto's plan as the framework would run it, if it can. */
async function solve(scenario, runs_on, signal) {
  const { as_run } = runs_on ? await requestView("form", scenario, { runs_on }, signal) : { as_run: {} };
  return as_run && storedPlan({ scenario: { ...scenario, ...as_run } }, signal);
}
