// The side panel. It keeps no scenario of its own: it shows the app's state, and edits that.

import { listed, tabled } from "./address.js";
import { button, el, fill } from "./dom.js";
import { Field } from "./field.js";
import { fileDrop } from "./files.js";
import { sourceOf, valueAt, withValue, withValues } from "./scenario.js";

const SOURCES = { model: "Model", costs: "Direct costs", inference: "Inference" };
const HALVES = ["costs.backward_input_ms", "costs.backward_weight_ms"];
const RUNS_ON = {
  key: "for",
  label: "Framework",
  help: "Keep to what this framework runs, priced as it would run there",
  kind: "choice",
  columns: 3,
  default: null,
  sources: ["model", "costs"],
};

export class Panel {
  #app;
  #fields = [];
  #sections;
  #sourceButtons;
  #others = el("div.others");
  #form = {}; // The service's last word on defaults, and on which fields apply.
  #problems = new Map(); // By the key that the service blames: {field, message}.
  #lastEdited = null;

  constructor(app) {
    this.#app = app;
    const runsOn = { ...RUNS_ON, choices: Object.keys(app.choices.frameworks) };
    this.#sections = app.choices.sections.map(({ title, fields }) =>
      this.#section(title, fields.flatMap((spec) => (spec.key === "framework" ? [runsOn, spec] : spec))),
    );
    this.#sourceButtons = Object.entries(SOURCES).map(([source, title]) =>
      button("", title, () => this.#switchTo(source), { value: source }),
    );
    this.element = el(
      "form",
      { onsubmit: (event) => event.preventDefault() },
      el("div.joined.sources", { role: "group", "aria-label": "Kind of scenario" }, this.#sourceButtons),
      fileDrop(app, "Drop a config.json, script or device file"),
      this.#others,
      this.#sections.map(({ element }) => element),
      button(".link", "Reset to the example", () => app.open({}, { view: app.state.view })),
    );
  }

  /** `form` is the service's reply on the scenario, once there is one. */
  show(form) {
    if (form?.defaults) this.#form = form;
    const { state } = this.#app;
    const { defaults = {}, applying = [] } = this.#form;
    const [source, suggested] = [sourceOf(state.scenario), listed(state.suggested) ?? []];
    for (const each of this.#sourceButtons) each.setAttribute("aria-pressed", each.value === source);
    for (const { element, fields } of this.#sections) {
      const shown = fields.filter((field) => {
        const { key, sources, when } = field.spec;
        const value = key === RUNS_ON.key ? state.for : valueAt(state.scenario, key);
        // A key that is set stays in sight even where it does not apply, so that it can be cleared.
        const applies = (sources.includes(source) && (!when || applying.includes(key))) || value !== undefined;
        field.show({ value, applies, byDefault: valueAt(defaults, key), isSuggested: suggested.includes(key) });
        return applies;
      });
      element.hidden = !shown.length;
    }
    fill(this.#others, this.#keysWithoutField().map((key) => this.#chip(key)));
  }

  /** Shows messages, by the key that each blames, beside their fields. Returns them as worded there. */
  showProblems(messages) {
    const before = this.#problems;
    const blame = (key, message) => before.get(key)?.field ?? this.#blamed(key, message);
    this.#problems = new Map(Object.entries(messages).map(([key, message]) => [key, { field: blame(key, message), message }]));
    const problems = [...this.#problems.values()];
    for (const problem of problems) problem.message = problem.field?.doubt || problem.message;
    for (const field of this.#fields) field.showProblem(problems.find((each) => each.field === field)?.message);
    [...this.#problems].find(([key]) => !before.has(key))?.[1].field?.scrollToProblem();
    return [...new Set(problems.map(({ message }) => message))];
  }

  /** Clears the messages that are not among `messages` any more. */
  keepProblems(messages) {
    this.showProblems(Object.fromEntries(Object.entries(messages).filter(([key]) => this.#problems.has(key))));
  }

  /** Where two keys do not go together, the message stands by the one that was just typed. */
  #blamed(key, message) {
    const typed = this.#lastEdited;
    if (typed?.isTyped && message.split(/[^\w]+/).includes(typed.spec.key.split(".").at(-1))) return typed;
    return this.#fields.find(({ spec }) => `${key}.`.startsWith(`${spec.key}.`));
  }

  #section(title, specs) {
    const fields = specs.map((spec) => {
      const field = new Field(spec, (value) => {
        this.#lastEdited = field;
        this.#edit(spec.key, value);
      });
      return field;
    });
    this.#fields.push(...fields);
    const grid = el("div.fields", {}, fields.flatMap((field) => field.elements));
    return { fields, element: el("fieldset", {}, el("legend", {}, title), grid) };
  }

  #edit(key, value) {
    const { state } = this.#app;
    if (key === RUNS_ON.key) return this.#app.update({ for: value });
    const suggested = listed(state.suggested) ?? [];
    // Halves that came with the example must not outweigh a backward that was typed.
    const replaced = key === "costs.backward_ms" && HALVES.every((half) => suggested.includes(half)) ? HALVES : [];
    const unset = Object.fromEntries(replaced.map((half) => [half, undefined]));
    this.#app.type({
      scenario: withValue(withValues(state.scenario, unset), key, value),
      suggested: suggested.filter((each) => each !== key && !replaced.includes(each)).join(",") || undefined,
      ...(key === "schedule" && { plan: undefined, show: undefined, best: undefined }),
    });
  }

  /** Keys that the other kind of scenario does not read are set aside, and come back with their own. */
  #switchTo(source) {
    const { state, choices } = this.#app;
    if (source === sourceOf(state.scenario)) return;
    const isRead = ([key]) => this.#fields.find(({ spec }) => spec.key.split(".")[0] === key)?.spec.sources.includes(source) ?? true;
    const all = Object.entries({ ...tabled(state.aside), ...state.scenario }).filter(([key]) => key !== "mode");
    const kept = Object.fromEntries(all.filter(isRead));
    const isUntouched = ([key, value]) => key !== "model" && Object.values(choices.starts).some((start) => JSON.stringify(start[key]) === JSON.stringify(value));
    const aside = all.filter((entry) => !isRead(entry) && !isUntouched(entry));
    const suggested = (listed(state.suggested) ?? []).filter((key) => !HALVES.includes(key));
    this.#lastEdited = null;
    this.#app.go({
      scenario: { ...choices.starts[source], ...kept, ...(source === "inference" && { mode: source }) },
      aside: aside.length ? JSON.stringify(Object.fromEntries(aside)) : undefined,
      suggested: [...suggested, ...(source === "costs" && !kept.costs ? HALVES : [])].join(",") || undefined,
    });
  }

  /** A link may set keys that are misspelt. */
  #keysWithoutField() {
    const { costs, mode, ...rest } = this.#app.state.scenario;
    const odd = [costs !== undefined && costs?.constructor !== Object && "costs", !/^(training|inference|undefined)$/i.test(mode) && "mode"];
    const keys = [...Object.keys(rest), ...Object.keys(costs?.constructor === Object ? costs : {}).map((key) => `costs.${key}`)];
    return [...keys, ...odd].filter((key) => key && !this.#fields.some(({ spec }) => spec.key === key));
  }

  #chip(key) {
    const text = `${key}: ${JSON.stringify(valueAt(this.#app.state.scenario, key))}  ×`;
    return button("", text, () => this.#edit(key, undefined), { title: `Remove ${key}` });
  }
}
