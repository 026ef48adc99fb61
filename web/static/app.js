// The dashboard: one state, held in the URL, a side panel that edits it, and views that show it.
//
// The app says "change" when the state has changed, and "drawn" when the open view has caught up.

import { addressOf, readAddress } from "./address.js";
import { button, el, fill, prose } from "./dom.js";
import { Latest, wasAborted } from "./latest.js";
import { Panel } from "./panel.js";
import { Plans } from "./plans.js";
import { connection, pause, untilAnswered } from "./recovery.js";
import { withValues } from "./scenario.js";
import { Problem, requestView } from "./service.js";
import { themeButton } from "./theme.js";
import { VIEWS } from "./views/index.js";

const TYPING_PAUSE_MS = 120;
const [main, nav, banner] = ["main", "nav", "#problem"].map((selector) => document.querySelector(selector));

class App extends EventTarget {
  state = { scenario: {} };
  #views;
  #tabs;
  #panel;
  #refreshing = new Latest();

  constructor(choices) {
    super();
    this.choices = choices;
    this.plans = new Plans(this);
    this.#panel = new Panel(choices, (scenario, { afresh } = {}) =>
      afresh ? this.open(scenario, { view: this.state.view }) : this.type({ scenario }),
    );
    this.#views = new Map(Object.entries(VIEWS).map(([name, make]) => [name, make(this)]));
    this.#tabs = new Map([...this.#views].map(([name, { title }]) => [name, el("a", {}, title)]));
    document.querySelector("aside").append(this.#panel.element);
    nav.append(...this.#tabs.values());
    main.append(...[...this.#views.values()].map(({ element }) => element));
    addEventListener("hashchange", () => this.#followAddress());
    this.#followAddress();
  }

  /** Changes part of the state, in place in the browser's history. `undefined` removes a key. */
  update(changes, afterMs = 0) {
    this.#setState({ ...this.state, ...changes });
    showProblem(null);
    main.setAttribute("aria-busy", true);
    this.#refresh(afterMs, this.#refreshing.start());
  }

  /** As `update`, for each keystroke: results go stale at once, and are asked for after a pause. */
  type(changes) {
    this.update(changes, TYPING_PAUSE_MS);
  }

  /** As `update`, but as a step that the Back button undoes. */
  go(changes) {
    history.pushState(null, "", location.hash);
    this.update(changes);
  }

  /** Sets keys of the scenario, as a step that the Back button undoes. */
  edit(values, page = {}) {
    this.go({ ...page, scenario: withValues(this.state.scenario, values) });
  }

  /** Goes to another scenario, and keeps nothing of the state. The Back button undoes it. */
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
    const { scenario, ...page } = readAddress();
    this.state = page;
    main.scrollTop = 0;
    this.update({ scenario: Object.keys(scenario).length ? scenario : this.choices.example });
  }

  #setState(state) {
    const applying = [...this.#views].filter(([, { appliesTo = isTraining }]) => appliesTo(state)).map(([name]) => name);
    const view = applying.includes(state.view) ? state.view : (applying[0] ?? "compare");
    this.state = { ...state, view };
    history.replaceState(null, "", addressOf(this.state));
    for (const [name, tab] of this.#tabs) {
      Object.assign(tab, { href: addressOf({ ...this.state, view: name }), hidden: !applying.includes(name) });
      tab.setAttribute("aria-current", name === view && "page");
      this.#views.get(name).element.hidden = name !== view;
    }
    this.#showPanel();
    this.dispatchEvent(new Event("change"));
  }

  async #refresh(afterMs, signal) {
    const view = this.#views.get(this.state.view);
    let problem = null;
    try {
      await pause(afterMs, signal);
      await untilAnswered(() => view.refresh(this.state, signal), signal);
    } catch (error) {
      problem = error;
    }
    if (signal.aborted) return;
    main.setAttribute("aria-busy", false);
    this.#showPanel();
    this.#panel.showProblem(problem?.key, problem?.message);
    if (!problem) return this.dispatchEvent(new CustomEvent("drawn", { detail: view.element }));
    const isInput = problem.status === 422;
    showProblem(problem, !isInput && button(".link", "Try again", () => this.update({})));
  }

  #showPanel() {
    this.#panel.show(this.state.scenario, this.plans.last?.resolved);
  }
}

function isTraining({ scenario }) {
  return !/^inference$/i.test(scenario.mode);
}

function showProblem(error, ...actions) {
  fill(banner, error && prose(error.message), actions).hidden = !error;
  if (error && !(error instanceof Problem)) reportError(error); // A bug, not bad input.
}

const offline = el("span.badge.bad", { role: "status", id: "offline", hidden: true }, "The service does not answer. Reconnecting…");
connection.addEventListener("change", () => (offline.hidden = !connection.lost));
document.querySelector("header").append(offline, themeButton());
untilAnswered(() => requestView("choices", {}, {})).then((choices) => new App(choices)).catch(showProblem);
