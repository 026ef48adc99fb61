// Builds elements. Strings always become text nodes, so users' text is never read as markup.

const SVG = "http://www.w3.org/2000/svg";

/** `el("button.primary", {onclick}, "Run")`. Null and false attributes and children are left out. */
export function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  return build(element, attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS(SVG, tag), attributes, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(isGiven));
  return element;
}

export function button(selector, text, onclick, attributes = {}) {
  return el(`button${selector}`, { type: "button", onclick, ...attributes }, text);
}

export function option(value, text = value) {
  return el("option", { value }, text);
}

/** Returns a sentence of the service's as nodes, with what it has in `backticks` set as code. */
export function prose(sentence) {
  return sentence.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", {}, part) : part));
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (!isGiven(value)) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

function isGiven(value) {
  return value !== null && value !== undefined && value !== false;
}
