// Tables of figures that the server has already formatted.

import { el } from "./dom.js";

/** A column is {title, cell(row), kind}. One that is empty in every row is left out. */
export function table(columns, rows, rowAttributes = () => ({})) {
  const filled = columns
    .map((column) => ({ ...column, cells: rows.map(column.cell) }))
    .filter(({ cells }) => cells.some(Boolean));
  const head = filled.map(({ title, kind, help }) => el("th", { class: kind, scope: "col", title: help }, title));
  const line = (row, index) =>
    el("tr", rowAttributes(row), filled.map(({ cells, kind }) => el("td", { class: kind }, cells[index])));
  const body = el("tbody", {}, rows.map(line));
  return el("div.scrolls", {}, el("table", {}, el("thead", {}, el("tr", {}, head)), body));
}

export function figureColumn(title, key, help) {
  return { title, help, kind: "number", cell: (row) => row.figures[key] };
}

/** The columns of simulated plans, in the comparison and in the search. */
export function resultColumns() {
  const headroom = ({ fits, figures }) =>
    figures.headroom && el("span", { class: !fits && "bad", title: `Peak ${figures.peak}` }, figures.headroom);
  return [
    figureColumn("Step", "step"),
    figureColumn("vs first", "against_best", "Step time against the first row's"),
    figureColumn("Bubble", "bubble", "The share of the step that the mean rank is idle"),
    figureColumn("MFU", "mfu", "Model FLOPs utilisation"),
    figureColumn("Tokens/s", "tokens_per_s"),
    figureColumn("Days", "days"),
    figureColumn("GPU hours", "gpu_hours"),
    figureColumn("Cost", "cost"),
    { title: "Headroom", help: "Memory left on the fullest rank. Below zero, it does not fit", kind: "number", cell: headroom },
  ];
}
