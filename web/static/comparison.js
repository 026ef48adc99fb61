// A comparison of schedules, as both the dashboard and the report show it.

import { breakdownBar } from "./breakdown.js";
import { el, fill } from "./dom.js";
import { legend } from "./legend.js";
import { Stack } from "./stack.js";
import { resultColumns, table } from "./table.js";
import { Verdict } from "./verdict.js";

export class Comparison {
  #summary = null;
  #boxes = new Map(); // Each schedule's tick box.
  #table = el("section.card.schedules");
  #onToggle;
  #verdict;
  #stack;

  /** `onToggle` gets the schedules that are now ticked. */
  constructor({ onToggle, fetchWindow, actions = [] }) {
    this.#onToggle = onToggle;
    this.#verdict = new Verdict(...actions);
    this.#stack = new Stack({ fetchWindow });
    this.element = el("div.column", {}, this.#verdict.element, this.#table, this.#stack.element);
  }

  /** Shows the summary, and those `charts` that are in `shown`, in the table's order. */
  show(summary, charts, shown) {
    if (summary !== this.#summary) this.#showSummary(summary);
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
        !row.fits && el("span.badge.bad", {}, "does not fit"),
      );
    const longestMs = Math.max(...rows.map((row) => row.step_ms));
    const columns = [
      { title: "Schedule", help: "Tick to draw the timeline", cell: name },
      ...resultColumns(),
      { title: "Where the time goes", kind: "wide", cell: (row) => breakdownBar(row, styles, longestMs) },
    ];
    const reasons = skipped.map(({ schedule, reason }) => el("p", {}, `${schedule}: ${reason}`));
    const whySkipped = reasons.length > 0 && el("details", {}, el("summary", {}, `${reasons.length} skipped`), reasons);
    this.#verdict.show(summary);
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
