// A comparison of schedules, as both the dashboard and the report show it.

import { partsBar } from "./breakdown.js";
import { el, fill } from "./dom.js";
import { legend } from "./legend.js";
import { showMemory } from "./memory.js";
import { Stack } from "./stack.js";
import { resultColumns, table } from "./table.js";
import { Verdict } from "./verdict.js";

export class Comparison {
  #summary = null;
  #boxes = new Map(); // Each schedule's tick box.
  #table = el("section.card.schedules");
  #memory = el("section.card.memory");
  #onToggle;
  #verdict;
  #stack;

  /** `onToggle` gets the schedules that are now ticked. */
  constructor({ onToggle, fetchWindow, actions = [] }) {
    this.#onToggle = onToggle;
    this.#verdict = new Verdict(...actions);
    this.#stack = new Stack({ fetchWindow });
    this.element = el("div.column", {}, this.#verdict.element, this.#table, this.#memory, this.#stack.element);
  }

  /** Shows the summary, and those `charts` that are in `shown`, in the table's order. */
  show(summary, charts, shown, chosen = summary.rows[0]) {
    if (summary !== this.#summary) this.#showSummary(summary);
    // The verdict speaks of the best plan's memory already.
    this.#verdict.show({ ...summary, warning: chosen !== summary.rows[0] && chosen.warning });
    showMemory(this.#memory, chosen);
    for (const [schedule, box] of this.#boxes) box.checked = shown.includes(schedule);
    const ticked = this.#ticked();
    return this.#stack.show(ticked.flatMap((schedule) => charts.filter(({ title }) => title === schedule)));
  }

  /** Shows one timeline alone, while a large comparison is still being made. */
  preview(chart) {
    this.#summary = null;
    this.#verdict.show({ verdict: `Comparing the schedules: meanwhile, this is ${chart.title}.` });
    this.element.classList.add("preview");
    return this.#stack.show([chart]);
  }

  /** Takes back a preview whose comparison will not come. */
  endPreview() {
    if (this.element.classList.contains("preview")) this.element.classList.remove("preview", "loaded");
  }

  #showSummary(summary) {
    this.element.classList.remove("preview");
    const { rows, legend: styles, skipped } = (this.#summary = summary);
    const onchange = () => this.#onToggle(this.#ticked());
    this.#boxes = new Map(rows.map(({ schedule }) => [schedule, el("input", { type: "checkbox", onchange })]));
    const name = (row) =>
      el(
        "label.inline",
        { title: row.description },
        this.#boxes.get(row.schedule),
        el("span.name", {}, row.schedule),
        row.virtual_stages > 1 && el("span.muted", { title: "Stages per rank" }, `×${row.virtual_stages}`),
      );
    const longestMs = Math.max(...rows.map((row) => row.step_ms));
    const columns = [
      { title: "Schedule", help: "Tick to draw the timeline", cell: name },
      ...resultColumns(),
      { title: "Where the time goes", kind: "wide", cell: (row) => partsBar(row.breakdown, styles, ({ ms }) => ms / longestMs) },
    ];
    const reasons = skipped.map(({ schedule, reason }) => el("p", {}, `${schedule}: ${reason}`));
    const whySkipped = reasons.length > 0 && el("details", {}, el("summary", {}, `${reasons.length} skipped`), reasons);
    fill(
      this.#table,
      table(columns, rows, (row) => ({ class: row.fits ? row === rows[0] && "best" : "unfit" })),
      el("div.table-foot", {}, el("div.grow", {}, whySkipped), legend(styles)),
    );
  }

  #ticked() {
    return [...this.#boxes].filter(([, box]) => box.checked).map(([schedule]) => schedule);
  }
}
