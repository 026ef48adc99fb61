// A Plotly figure that follows the theme and the width of its element.

import { el } from "./dom.js";
import { theme } from "./theme.js";

const CONFIG = {
  displayModeBar: false,
  showTips: false,
  showAxisDragHandles: false,
  showAxisRangeEntryBoxes: false,
};

export class Plot {
  element = el("div.plot");
  width = 0;
  #figure = null;
  #options;
  #resizes = new ResizeObserver(() => this.element.clientWidth !== this.width && this.#redraw());
  #redraw = () => this.#figure && this.draw(this.#figure);

  /** `events` are Plotly's, by name. `onDraw` is called after every drawing. */
  constructor({ config = {}, events = {}, onDraw = () => {} } = {}) {
    this.#options = { config, events, onDraw };
    this.#resizes.observe(this.element);
    theme.addEventListener("change", this.#redraw);
  }

  async draw(figure) {
    this.#figure = figure;
    this.width = this.element.clientWidth;
    if (!this.width) return; // Hidden. Showing it is a resize.
    const { config, events, onDraw } = this.#options;
    const { data, layout } = painted(figure, colourLookup());
    const isFirst = !this.element.layout;
    const drawn = Plotly.react(this.element, data, { ...layout, width: this.width }, { ...CONFIG, ...config });
    if (isFirst) for (const [name, handler] of Object.entries(events)) this.element.on(name, handler);
    await drawn;
    onDraw();
  }

  remove() {
    this.#resizes.disconnect();
    theme.removeEventListener("change", this.#redraw);
    Plotly.purge(this.element);
  }
}

/** Returns a copy with the theme's colours in place of `var(--name)`. Data arrays are shared. */
function painted(value, lookUp, key = "") {
  if (typeof value === "string") return key.endsWith("color") ? lookUp(value) : value;
  if (value === null || typeof value !== "object") return value;
  if (Array.isArray(value)) {
    return value[0]?.constructor === Object ? value.map((item) => painted(item, lookUp)) : value;
  }
  return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, painted(item, lookUp, name)]));
}

const knownColours = new Map();

/** Returns a function from `var(--name)` to the colour that it has in the present theme. */
export function colourLookup() {
  const themeName = document.documentElement.dataset.theme;
  return (colour) => {
    const key = `${themeName} ${colour}`;
    if (!knownColours.has(key)) {
      const probe = document.body.appendChild(el("span", { hidden: true }));
      probe.style.color = colour;
      knownColours.set(key, getComputedStyle(probe).color);
      probe.remove();
    }
    return knownColours.get(key);
  };
}
