// Tables of figures that the server has already formatted.

import { el } from "./dom.js";

const FITS = {
  safe: { word: "safe", help: "It fits, even if the memory model errs by its typical error" },
  tight: { word: "tight", help: "It fits by less than the memory model's error, so it may run out of memory" },
  no: { word: "too large", help: "It does not fit" },
};

/** A column is {title, cell(row), kind}. One that is empty in every row is left out.
 *  Rows with the same `headingOf(row)` stand under that heading. */
export function table(columns, rows, rowAttributes = () => ({}), headingOf = () => null) {
  const filled = columns
    .map((column) => ({ ...column, cells: rows.map(column.cell) }))
    .filter(({ cells }) => cells.some(Boolean));
  const head = filled.map(({ title, kind, help }) => el("th", { class: kind, scope: "col", title: help }, title));
  const line = (row, index) =>
    el("tr", rowAttributes(row), filled.map(({ cells, kind }) => el("td", { class: kind }, cells[index])));
  const heading = (row, index) => {
    const text = headingOf(row);
    const isNew = text && (index === 0 || text !== headingOf(rows[index - 1]));
    return isNew && el("tr.heading", {}, el("th", { colspan: filled.length, scope: "rowgroup" }, text));
  };
  const body = el("tbody", {}, rows.flatMap((row, index) => [heading(row, index), line(row, index)]));
  return el("div.scrolls", {}, el("table", {}, el("thead", {}, el("tr", {}, head)), body));
}

export function fitBadge(fit) {
  return el("span.badge.fit", { "data-fit": fit, title: FITS[fit].help }, FITS[fit].word);
}

/** A `minor` column makes way in a narrow window. */
export function figureColumn(title, key, help, kind = "") {
  return { title, help, kind: `number ${kind}`, cell: (row) => row.figures[key] };
}

/** The columns of simulated plans, in the comparison and in the search. */
export function resultColumns() {
  const headroom = ({ fit, figures }) => figures.headroom && el("span", { title: `Peak ${figures.peak}` }, figures.headroom, fitBadge(fit));
  return [
    figureColumn("Step", "step"),
    figureColumn("Error", "error", "The typical error of the predicted step time", "error"),
    figureColumn("vs first", "against_best", "Step time against the first row's", "spare"),
    figureColumn("Bubble", "bubble", "The share of the step that the mean rank is idle", "minor"),
    figureColumn("MFU", "mfu", "Model FLOPs utilisation", "spare"),
    figureColumn("Tokens/s", "tokens_per_s", null, "minor"),
    figureColumn("Days", "days", null, "days"),
    figureColumn("GPU hours", "gpu_hours", null, "least"),
    figureColumn("Cost", "cost"),
    { title: "Headroom", help: "Memory left on the fullest rank. Below zero, it does not fit", kind: "number", cell: headroom },
  ];
}
