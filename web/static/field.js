// One field of the side panel. Text that does not parse is sent as typed: the service reports the error.

import { el, fill, option, prose } from "./dom.js";

const CUSTOM = "custom"; // Stands for a value that is not among the choices, such as a config.json.

const asNumber = (text) => (text !== "" && Number.isFinite(+text) ? +text : text);
const asText = (value) => (typeof value === "object" ? JSON.stringify(value) : String(value));

const TEXT_KINDS = {
  number: { parse: asNumber, format: asText },
  list: {
    parse(text) {
      const items = text.split(/[\s,[\]]+/).filter(Boolean).map(asNumber);
      return items.length === 1 ? items[0] : items;
    },
    format: (value) => [value].flat().map(asText).join(", "),
  },
  factors: {
    parse(text) {
      const pairs = text.split(",").filter((part) => part.trim()).map((part) => part.split(/[:=]/));
      if (pairs.some((pair) => pair.length !== 2)) return text;
      return Object.fromEntries(pairs.map(([rank, factor]) => [rank.trim(), asNumber(factor.trim())]));
    },
    format: (value) =>
      typeof value === "object" ? Object.entries(value).map((pair) => pair.join(": ")).join(", ") : asText(value),
    example: "rank: factor",
  },
};

export class Field {
  #problem;
  #control;

  /** `onEdit` gets the new value, or `undefined` for the default. */
  constructor(spec, onEdit) {
    this.spec = spec;
    const make = { choice: choiceControl, switch: switchControl }[spec.kind] ?? textControl;
    this.#control = make(spec, onEdit);
    const { input } = this.#control;
    input.name = spec.key;
    this.#problem = el("p.field-problem", { id: `problem-${spec.key}`, hidden: true });
    input.setAttribute("aria-describedby", this.#problem.id);
    const label =
      spec.kind === "switch" ? el("label.inline", {}, input, spec.label) : el("label.field", {}, spec.label, input);
    label.title = spec.help;
    label.style.gridColumn = `span ${spec.columns}`;
    this.elements = [label, this.#problem];
  }

  /** `resolved` is what the service made of the key, which an empty field shows in grey. */
  show(value, resolved, applies) {
    this.elements[0].hidden = !applies;
    this.#control.show(value ?? undefined, resolved ?? undefined);
  }

  showProblem(message) {
    this.#control.input.setAttribute("aria-invalid", Boolean(message));
    fill(this.#problem, message && prose(message)).hidden = !message;
    if (message) this.#problem.scrollIntoView({ block: "nearest" });
  }
}

function textControl(spec, onEdit) {
  const { parse, format, example } = TEXT_KINDS[spec.kind];
  const typed = () => (input.value.trim() === "" ? undefined : parse(input.value.trim()));
  const onkeydown = (event) => {
    const step = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    const now = asNumber(input.value.trim() || input.placeholder);
    if (!step || typeof now !== "number") return;
    event.preventDefault();
    input.value = +Math.max(0, now + step).toPrecision(12);
    onEdit(typed());
  };
  const input = el("input", { autocomplete: "off", spellcheck: "false", onkeydown, oninput: () => onEdit(typed()) });
  const show = (value, resolved = spec.default) => {
    // Text that already means the value stays, or "1." would become "1" under the cursor.
    if (JSON.stringify(typed()) !== JSON.stringify(value)) input.value = value === undefined ? "" : format(value);
    input.placeholder = example ?? (resolved === null ? "" : format(resolved));
  };
  return { input, show };
}

function choiceControl(spec, onEdit) {
  let custom;
  const chosen = () => (input.value === CUSTOM ? custom : spec.choices.find((choice) => `${choice}` === input.value));
  const input = el("select", { onchange: () => onEdit(chosen() === spec.default ? undefined : chosen()) });
  const unset = spec.default === null && spec.key !== "model" && option("", spec.key === "schedule" ? "none" : "default");
  const choices = spec.choices.map((choice) => option(choice));
  const show = (value = spec.default ?? undefined) => {
    const isCustom = value !== undefined && !spec.choices.includes(value);
    if (isCustom) custom = value;
    fill(input, unset, custom !== undefined && option(CUSTOM, describe(custom)), choices);
    input.value = isCustom ? CUSTOM : (value ?? "");
  };
  return { input, show };
}

function switchControl(spec, onEdit) {
  const onchange = () => onEdit(input.checked === spec.default ? undefined : input.checked);
  const input = el("input", { type: "checkbox", onchange });
  return { input, show: (value = spec.default) => (input.checked = value) };
}

function describe(value) {
  if (Array.isArray(value)) return value.join(", ");
  if (typeof value !== "object") return String(value);
  return value.layers ? `${value.layers} layers of width ${value.hidden}` : CUSTOM;
}
