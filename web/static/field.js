// One field of the side panel.

import { el, fill, option, prose } from "./dom.js";
import { asNumber, typedAs } from "./typed.js";

const CUSTOM = "custom"; // Stands for a value that is not among the choices, such as a file's name.
const SOME_PARTS = "some parts";
const UNSET = { schedule: "none", for: "any" };

export class Field {
  #label;
  #problem;
  #control;

  /** `onEdit` gets the new value, or `undefined` for the default. */
  constructor(spec, onEdit) {
    this.spec = spec;
    const make = { choice: choiceControl, parts: partsControl, switch: switchControl }[spec.kind] ?? textControl;
    this.#control = make(spec, onEdit);
    const { input, beneath } = this.#control;
    input.name = spec.key;
    this.#problem = el("p.field-problem", { id: `problem-${spec.key}`, hidden: true });
    input.setAttribute("aria-describedby", this.#problem.id);
    this.#label =
      spec.kind === "switch" ? el("label.inline", {}, input, spec.label) : el("label.field", {}, spec.label, input);
    this.#label.title = spec.help;
    this.#label.style.gridColumn = `span ${spec.columns}`;
    this.elements = [this.#label, this.#problem, beneath];
  }

  /** What is wrong with the text in the field, where the page can tell. */
  get doubt() {
    return this.#control.doubt?.();
  }

  get isTyped() {
    return Boolean(this.#control.doubt);
  }

  /** An empty field shows `byDefault` in grey. A suggested value is grey too. */
  show({ value, byDefault, applies, isSuggested }) {
    // A field never goes while it is being typed in.
    this.#label.hidden = !applies && !(this.isTyped && this.#control.input === document.activeElement);
    this.#control.input.classList.toggle("suggested", isSuggested);
    this.#control.show(value ?? undefined, byDefault ?? undefined);
  }

  showProblem(message) {
    this.#control.input.setAttribute("aria-invalid", Boolean(message));
    fill(this.#problem, message && prose(message)).hidden = !message;
  }

  scrollToProblem() {
    this.#problem.scrollIntoView({ block: "nearest" });
  }
}

function textControl(spec, onEdit) {
  const { parse, format, doubt } = typedAs(spec.kind);
  const typed = () => parse(input.value.trim());
  const onkeydown = (event) => {
    const step = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    const now = asNumber(input.value.trim() || input.placeholder);
    if (!step || typeof now !== "number") return;
    event.preventDefault();
    input.value = +Math.max(0, now + step).toPrecision(12);
    onEdit(typed());
  };
  const beneath = spec.choices.length > 0 && el("datalist", { id: `choices-${spec.key}` }, spec.choices.map((each) => option(each)));
  const attributes = { autocomplete: "off", spellcheck: "false", list: beneath && beneath.id };
  const input = el("input", { ...attributes, onkeydown, oninput: () => onEdit(typed()) });
  const show = (value, byDefault = spec.default) => {
    // Text that already means the value stays, or "1." would become "1" under the cursor.
    if (JSON.stringify(typed()) !== JSON.stringify(value)) input.value = value === undefined ? "" : format(value);
    // What the service made of a typed value is not the default.
    input.placeholder = spec.hint ?? (byDefault === null || value !== undefined ? "" : format(byDefault));
  };
  return { input, beneath, show, doubt: () => input.value.trim() && doubt(input.value.trim()) };
}

function choiceControl(spec, onEdit) {
  let custom;
  // Where the default depends on other keys, it is a choice of its own.
  const fixedDefault = spec.key === "framework" ? null : spec.default;
  const chosen = () => (input.value === CUSTOM ? custom : spec.choices.find((choice) => `${choice}` === input.value));
  const input = el("select", { onchange: () => onEdit(chosen() === fixedDefault ? undefined : chosen()) });
  const unset = fixedDefault === null && spec.key !== "model" && option("");
  const choices = spec.choices.map((choice) => option(choice));
  const show = (value = fixedDefault ?? undefined, byDefault = undefined) => {
    const isCustom = value !== undefined && !spec.choices.includes(value);
    if (isCustom) custom = value;
    if (unset) unset.text = UNSET[spec.key] ?? (value === undefined && byDefault ? `(${byDefault})` : "default");
    const options = [unset, custom !== undefined && option(CUSTOM, describe(custom)), ...choices].filter(Boolean);
    // Filling a menu anew would close it.
    if (`${options.map(({ text }) => text)}` !== `${[...input.options].map(({ text }) => text)}`) fill(input, options);
    input.value = isCustom ? CUSTOM : (value ?? "");
  };
  return { input, show };
}

/** A choice of words, or else a list of parts to tick. */
function partsControl(spec, onEdit) {
  const choices = [...spec.choices, SOME_PARTS];
  const menu = choiceControl({ ...spec, choices }, (word) => onEdit(word === SOME_PARTS ? spec.parts.slice(0, 1) : word));
  const onchange = () => {
    const ticked = boxes.filter((box) => box.checked).map((box) => box.value);
    onEdit(ticked.length ? ticked : undefined);
  };
  const boxes = spec.parts.map((value) => el("input", { type: "checkbox", value, onchange }));
  const labels = boxes.map((box) => el("label.inline", {}, box, box.value));
  const beneath = el("div.parts", { role: "group", "aria-label": `${spec.label}: parts` }, labels);
  const show = (value) => {
    beneath.hidden = !Array.isArray(value);
    menu.show(beneath.hidden ? value : SOME_PARTS);
    for (const box of boxes) box.checked = !beneath.hidden && value.includes(box.value);
  };
  return { input: menu.input, beneath, show };
}

function switchControl(spec, onEdit) {
  const onchange = () => onEdit(input.checked === spec.default ? undefined : input.checked);
  const input = el("input", { type: "checkbox", onchange });
  // A link may say false in any way that the service reads.
  return { input, show: (value = spec.default) => (input.checked = !/^(false|f|no|n|off|0)$/i.test(value)) };
}

function describe(value) {
  if (Array.isArray(value)) return value.join(", ");
  if (typeof value !== "object") return String(value);
  return value.layers ? `${value.layers} layers of width ${value.hidden}` : (value.name ?? CUSTOM);
}
