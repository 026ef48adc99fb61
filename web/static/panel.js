// The side panel, in which the scenario is edited.

import { button, el, fill } from "./dom.js";
import { dropZone } from "./drop.js";
import { Field } from "./field.js";
import { Latest, wasAborted } from "./latest.js";
import { sourceOf, valueAt, withValue, withValues } from "./scenario.js";
import { requestJson } from "./service.js";

const SOURCES = { model: "Model", costs: "Direct costs" };

export class Panel {
  #scenario = {};
  #fields = [];
  #sections;
  #sourceButtons;
  #setAside; // Each source's own keys, kept while the other is in use.
  #others = el("div.others");
  #upload = new Latest();
  #onEdit;

  constructor({ sections, example, example_costs }, onEdit) {
    this.#onEdit = onEdit;
    this.#sections = sections.map((section) => this.#section(section));
    this.#setAside = { model: { model: example.model }, costs: { costs: example_costs } };
    this.#sourceButtons = Object.entries(SOURCES).map(([source, title]) =>
      button(".grow", title, () => this.#switchTo(source), { value: source }),
    );
    this.element = el(
      "form",
      { onsubmit: (event) => event.preventDefault() },
      el("div.joined", { role: "group", "aria-label": "Source of the times" }, this.#sourceButtons),
      this.#others,
      this.#sections.map(({ element }) => element),
      button(".link", "Reset to the example", () => onEdit(example, { afresh: true })),
    );
  }

  show(scenario, resolved = {}) {
    this.#scenario = scenario;
    const source = sourceOf(scenario);
    for (const each of this.#sourceButtons) each.setAttribute("aria-pressed", each.value === source);
    for (const { element, fields } of this.#sections) {
      const applying = fields.filter((field) => {
        const { key, only_with } = field.spec;
        const value = valueAt(scenario, key);
        // A key that is set stays in sight even where it does not apply, so that it can be cleared.
        const applies = [null, source].includes(only_with) || value !== undefined;
        field.show(value, valueAt(resolved, key), applies);
        return applies;
      });
      element.hidden = !applying.length;
    }
    fill(this.#others, this.#keysWithoutField().map((key) => this.#chip(key)));
  }

  /** Shows a message beside the field that `key` blames, and clears any other. */
  showProblem(key, message) {
    const blamed = this.#fields.find(({ spec }) => `${key}.`.startsWith(`${spec.key}.`));
    for (const field of this.#fields) field.showProblem(field === blamed ? message : null);
  }

  #section({ title, fields: specs }) {
    const fields = specs.map((spec) => new Field(spec, (value) => this.#edit(spec.key, value)));
    this.#fields.push(...fields);
    const takesModel = specs.some(({ key }) => key === "model");
    const drop = takesModel && dropZone("or drop a config.json", ([file]) => this.#readConfig(file), { name: "config" });
    const grid = el("div.fields", {}, fields.flatMap((field) => field.elements), drop);
    return { fields, element: el("fieldset", {}, el("legend", {}, title), grid) };
  }

  #edit(key, value) {
    this.#onEdit(withValue(this.#scenario, key, value));
  }

  #switchTo(source) {
    const from = sourceOf(this.#scenario);
    if (source === from) return;
    const specs = this.#fields.map(({ spec }) => spec).filter(({ only_with }) => only_with === from);
    const keys = specs.map(({ key }) => key.split(".")[0]).filter((key) => key in this.#scenario);
    if (keys.includes(from)) this.#setAside[from] = Object.fromEntries(keys.map((key) => [key, this.#scenario[key]]));
    const without = withValues(this.#scenario, Object.fromEntries(keys.map((key) => [key, undefined])));
    this.#onEdit({ ...this.#setAside[source], ...without });
  }

  async #readConfig(file) {
    try {
      const { model } = await requestJson("v1/models/from-config", { body: file, signal: this.#upload.start() });
      this.#edit("model", model);
    } catch (error) {
      if (!wasAborted(error)) this.showProblem("model", error.message);
    }
  }

  /** A link may set keys that the panel has no field for, or that are misspelt. */
  #keysWithoutField() {
    const { costs, ...rest } = this.#scenario;
    const keys = [...Object.keys(rest), ...Object.keys(costs ?? {}).map((key) => `costs.${key}`)];
    return keys.filter((key) => !this.#fields.some(({ spec }) => spec.key === key));
  }

  #chip(key) {
    const text = `${key}: ${JSON.stringify(valueAt(this.#scenario, key))}  ×`;
    return button("", text, () => this.#edit(key, undefined), { title: `Remove ${key}` });
  }
}
