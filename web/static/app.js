// The dashboard: a side panel that edits the state, and views that show it.
//
// A view is {title, element, refresh(state, signal)}. It is refreshed after every change of state,
// and leaves what it shows alone until it has a good reply.

import { addressOf, readAddress } from "./address.js";
import { el, fill, prose } from "./dom.js";
import { Latest, wasAborted } from "./latest.js";
import { Panel } from "./panel.js";
import { Plans } from "./plans.js";
import { Problem, requestView } from "./service.js";
import { themeButton } from "./theme.js";
import { compareView } from "./views/compare.js";
import { overlapView } from "./views/overlap.js";
import { runsView } from "./views/runs.js";
import { searchView } from "./views/search.js";
import { sweepView } from "./views/sweep.js";

const VIEWS = { compare: compareView, overlap: overlapView, search: searchView, sweep: sweepView, runs: runsView };
const TYPING_PAUSE_MS = 120;
const [main, nav, banner] = ["main", "nav", "#problem"].map((selector) => document.querySelector(selector));

class App {
  plans = new Plans();
  #views;
  #tabs;
  #panel;
  #refreshing = new Latest();
  #timer;

  constructor(choices) {
    this.choices = choices;
    this.#panel = new Panel(choices, (scenario, { afresh } = {}) =>
      afresh ? this.open(scenario, { view: this.state.view }) : this.update({ scenario }, TYPING_PAUSE_MS),
    );
    this.#views = new Map(Object.entries(VIEWS).map(([name, make]) => [name, make(this)]));
    this.#tabs = new Map([...this.#views].map(([name, { title }]) => [name, el("a", {}, title)]));
    document.querySelector("aside").append(this.#panel.element);
    nav.append(...this.#tabs.values());
    main.append(...[...this.#views.values()].map(({ element }) => element));
    addEventListener("hashchange", () => this.#followAddress());
    this.#followAddress();
  }

  /** Changes part of the state, in place in the browser's history. */
  update(changes, afterMs = 0) {
    this.state = { ...this.state, ...changes };
    history.replaceState(null, "", addressOf(this.state));
    const name = this.state.view;
    for (const [each, tab] of this.#tabs) {
      tab.href = addressOf({ ...this.state, view: each });
      tab.setAttribute("aria-current", each === name && "page");
      this.#views.get(each).element.hidden = each !== name;
    }
    this.#showPanel();
    main.setAttribute("aria-busy", true);
    const signal = this.#refreshing.start();
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#refresh(this.#views.get(name), signal), afterMs);
  }

  /** Goes to another scenario, as a step that the Back button undoes. */
  open(scenario, page = {}) {
    history.pushState(null, "", addressOf({ view: "compare", ...page, scenario }));
    this.#followAddress();
  }

  /** Returns the result of work that a user started, or nothing once its failure is shown. */
  async attempt(work) {
    try {
      return await work;
    } catch (error) {
      if (!wasAborted(error)) showProblem(error);
    }
  }

  #followAddress() {
    const { view, scenario, ...page } = readAddress();
    this.state = { view: this.#views.has(view) ? view : "compare", ...page };
    main.scrollTop = 0;
    this.update({ scenario: Object.keys(scenario).length ? scenario : this.choices.example });
  }

  async #refresh(view, signal) {
    let problem = null;
    try {
      await view.refresh(this.state, signal);
    } catch (error) {
      problem = error;
    }
    if (signal.aborted) return;
    main.setAttribute("aria-busy", false);
    // A view that has never had a good reply has nothing to show.
    view.element.classList.toggle("stale", problem !== null);
    if (!problem) view.element.classList.add("loaded");
    this.#showPanel();
    this.#panel.showProblem(problem?.key, problem?.message);
    showProblem(problem, view.element.classList.contains("loaded") && "Below is the last good result.");
  }

  #showPanel() {
    this.#panel.show(this.state.scenario, this.plans.summary?.resolved);
  }
}

function showProblem(error, remark) {
  fill(banner, error && prose(error.message), remark && el("span.muted", {}, remark)).hidden = !error;
  if (error && !(error instanceof Problem)) reportError(error); // A bug, not bad input.
}

document.querySelector("header").append(themeButton());
requestView("choices", {}, {}).then((choices) => new App(choices)).catch(showProblem);
