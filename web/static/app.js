// The dashboard: one state, held in the URL, a side panel that edits it, and views that show it.
//
// The app says "change" when the state has changed, and "drawn" when the open view has caught up.

import { addressOf, listed, readAddress } from "./address.js";
import { button, el, fill, prose } from "./dom.js";
import { Latest, wasAborted } from "./latest.js";
import { Panel } from "./panel.js";
import { Plans } from "./plans.js";
import { connection, pause, untilAnswered } from "./recovery.js";
import { Result } from "./result.js";
import { sourceOf, valueAt, withValues } from "./scenario.js";
import { Problem, requestView } from "./service.js";
import { themeButton } from "./theme.js";
import { VIEWS } from "./views/index.js";

const TYPING_PAUSE_MS = 120;
const [main, nav, banner] = ["main", "nav", "#problem"].map((selector) => document.querySelector(selector));
let busySince = 0;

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
    // The panel's defaults, mistakes and suggestions.
    this.form = new Result(
      this,
      ({ scenario, for: runs_on, suggested }) => [scenario, { runs_on, suggested: listed(suggested) }],
      (question, signal) => requestView("form", ...question, signal),
    );
    this.#panel = new Panel(this);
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
    showProblems([]);
    main.setAttribute("aria-busy", true);
    busySince = performance.now();
    showWait();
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
    const suggested = listed(this.state.suggested)?.filter((key) => !(key in values)).join(",") || undefined;
    this.go({ ...page, suggested, scenario: withValues(this.state.scenario, values) });
  }

  /** Goes to another scenario, and keeps only the pinned plan. The Back button undoes it. */
  open(scenario, page = {}) {
    history.pushState(null, "", addressOf({ view: "compare", pin: this.state.pin, ...page, scenario }));
    this.#followAddress();
  }

  /** Returns the result of work that a user started, or nothing once its failure is shown. */
  async attempt(work) {
    try {
      return await work;
    } catch (error) {
      if (!wasAborted(error)) showFailure(error);
    }
  }

  /** Says that what a view has drawn within `element` is current. The end of a refresh does so too. */
  drawn(element) {
    this.dispatchEvent(new CustomEvent("drawn", { detail: element }));
  }

  #followAddress() {
    const { scenario, ...page } = readAddress();
    this.state = page;
    main.scrollTop = 0;
    const { example, suggested } = this.choices;
    this.update(Object.keys(scenario).length ? { scenario } : { scenario: example, suggested: suggested.join(",") });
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
    this.#panel.show();
    this.dispatchEvent(new Event("change"));
  }

  async #refresh(afterMs, signal) {
    const view = this.#views.get(this.state.view);
    let [form, failure] = [null, null];
    try {
      await pause(afterMs, signal);
      form = this.#showForm(signal);
      if (this.state.suggested && this.#takeSuggestions(await form, signal)) return;
      await untilAnswered(() => view.refresh(this.state, signal), signal);
    } catch (error) {
      failure = error;
    }
    if (!failure && !signal.aborted) this.drawn(view.element);
    const { problems = {} } = (await form) ?? {};
    if (signal.aborted) return;
    main.setAttribute("aria-busy", false);
    // A view that needs less than the whole scenario, as Search does, is not held to the rest.
    if (!failure) return this.#panel.showProblems({});
    const isListed = Object.values(problems).includes(failure.message);
    const messages = this.#panel.showProblems({ ...(!isListed && { [failure.key ?? ""]: failure.message }), ...problems });
    showFailure(failure, messages, !failure.key && button(".link", "Try again", () => this.update({})));
  }

  /** Returns the service's reply for the panel. Without one, the view says what is wrong. */
  async #showForm(signal) {
    const form = await untilAnswered(() => this.form.load(signal), signal).catch(() => null);
    if (signal.aborted) return null;
    this.#panel.show(form);
    this.#panel.keepProblems(form?.problems ?? {});
    return form;
  }

  /** Lets the values that the user never typed follow the model. Returns whether any changed. */
  #takeSuggestions(form, signal) {
    signal.throwIfAborted();
    const { suggestions = {} } = form ?? {};
    const { scenario } = this.state;
    const differs = Object.entries(suggestions).some(([key, value]) => (valueAt(scenario, key) ?? null) !== value);
    if (differs) this.update({ scenario: withValues(scenario, suggestions) });
    return differs;
  }
}

function isTraining({ scenario }) {
  return sourceOf(scenario) !== "inference";
}

function showProblems(messages, action) {
  fill(banner, messages.map((message) => el("span", {}, prose(message))), action).hidden = !messages.length;
}

function showFailure(error, messages = [error.message], action = null) {
  showProblems(messages, action);
  if (!(error instanceof Problem)) reportError(error); // A bug, not bad input.
}

/** Counts the seconds of a long wait, which the stale result's label shows. */
function showWait() {
  const seconds = main.ariaBusy === "true" ? Math.floor((performance.now() - busySince) / 1000) : 0;
  main.style.setProperty("--waited", JSON.stringify(seconds > 1 ? ` ${seconds} s` : ""));
}

setInterval(showWait, 1000);
const offline = el("span.badge.bad", { role: "status", id: "offline", hidden: true }, "The service does not answer. Reconnecting…");
connection.addEventListener("change", () => (offline.hidden = !connection.lost));
document.querySelector("header").append(offline, themeButton());
untilAnswered(() => requestView("choices", {}, {})).then((choices) => new App(choices)).catch(showFailure);
