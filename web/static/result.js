// A result is a reply tied to the inputs that made it. It is current while the page's state gives
// those inputs. What was drawn from it, and what acts on it, works only for that long.

import { button } from "./dom.js";
import { Latest } from "./latest.js";

export class Result {
  last = null; // The last good reply, which may be stale. Never act on it.
  #app;
  #inputsOf;
  #ask;
  #answered = null; // The inputs of `last`, as JSON.
  #pending = null; // {inputs, view, reply}
  #asking = new Latest();
  #dependents = new Map(); // By element: {show(reply), drawnFrom}.

  /** `inputsOf(state)` returns plain data. `ask(inputs, signal)` may read nothing else of the state. */
  constructor(app, inputsOf, ask) {
    [this.#app, this.#inputsOf, this.#ask] = [app, inputsOf, ask];
    app.addEventListener("change", () => this.#onChange());
    app.addEventListener("drawn", ({ detail: view }) => this.#onDrawn(view));
  }

  /** The reply to the present state, or null. */
  get current() {
    return this.#answered === this.#inputs ? this.last : null;
  }

  /** Returns the current reply, and asks for it unless it is here or on its way. */
  async load(signal) {
    signal.throwIfAborted();
    const reply = this.current ?? (await (this.#pending ??= this.#start()).reply);
    signal.throwIfAborted();
    return reply;
  }

  /** Returns `element`, which is inert and marked until its view has drawn the current reply. */
  guard(element) {
    element.classList.add("result");
    return this.#depend(element, (reply) => {
      element.inert = !reply;
      element.classList.toggle("stale", !reply);
      if ("disabled" in element) element.disabled = !reply;
      if (reply) element.classList.add("loaded");
    });
  }

  /**
   * Returns a button that calls `act(reply)` with the current reply. It is disabled without one,
   * while `act` is at work, and while `refusal(reply)` gives a reason. A failure is shown.
   */
  action(selector, text, act, { refusal = () => null, title = "", ...attributes } = {}) {
    let working = false;
    const show = (reply) => {
      const reason = reply ? refusal(reply) : "Waits for the result of the scenario in the panel";
      Object.assign(element, { disabled: working || Boolean(reason), title: reason || title });
    };
    const onclick = async () => {
      const reply = this.current;
      if (!reply || working) return;
      working = true;
      this.#sync();
      await this.#app.attempt((async () => act(reply))());
      working = false;
      this.#sync();
    };
    const element = button(selector, text, onclick, attributes);
    return this.#depend(element, show);
  }

  get #inputs() {
    return JSON.stringify(this.#inputsOf(this.#app.state));
  }

  #start() {
    const { state } = this.#app;
    const [inputs, signal] = [this.#inputs, this.#asking.start()];
    const ask = async () => {
      const reply = await this.#ask(this.#inputsOf(state), signal);
      signal.throwIfAborted();
      [this.last, this.#answered] = [reply, inputs];
      return reply;
    };
    return { inputs, view: state.view, reply: ask().finally(() => signal.aborted || (this.#pending = null)) };
  }

  #depend(element, show) {
    this.#dependents.set(element, { show, drawnFrom: null });
    show(null);
    return element;
  }

  #onChange() {
    const pending = this.#pending;
    if (pending && (pending.inputs !== this.#inputs || pending.view !== this.#app.state.view)) {
      this.#asking.stop();
      this.#pending = null;
    }
    this.#sync();
  }

  #onDrawn(view) {
    const { current } = this;
    for (const [element, dependent] of this.#dependents) if (view.contains(element)) dependent.drawnFrom = current;
    this.#sync();
  }

  #sync() {
    const { current } = this;
    for (const { show, drawnFrom } of this.#dependents.values()) show(drawnFrom === current ? current : null);
  }
}
