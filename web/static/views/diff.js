// Why the panel's plan is slower or larger than a pinned one, part by part.

import { button, el, fill } from "../dom.js";
import { durationsLike, memory, signed, typed } from "../format.js";
import { planPicker } from "../plans.js";
import { Result } from "../result.js";
import { Problem, requestJson } from "../service.js";
import { table } from "../table.js";
import { Verdict } from "../verdict.js";

const NOISE = 1e-9;
const NO_PIN = "Pin a plan, then change the panel or open another from Search or Size. This view says what the change costs, part by part.";

/** Pins the chosen plan, in the URL. */
export function pinButton(app, text = "Pin") {
  const pin = (reply) => app.go({ pin: JSON.stringify(sourceOf(app.plans.chosen(reply))), view: "diff" });
  return app.plans.action("", text, pin, { title: "Keep this plan, to see how others differ from it" });
}

export function diffView(app) {
  const difference = new Result(
    app,
    ({ scenario, for: framework, plan, pin }) => ({ scenario, framework, plan, pin }),
    async ({ pin }, signal) => {
      const b = sourceOf(app.plans.chosen(await app.plans.load(signal)));
      return requestJson("v1/diff", { json: { a: readPin(pin), b }, signal });
    },
  );
  const picker = planPicker(app);
  const unpin = button("", "Unpin", () => app.go({ pin: undefined }));
  const openPinned = difference.action("", "Open A", ({ a }) => app.open(a.scenario, { plan: a.schedule, pin: app.state.pin }));
  const [verdict, tables, empty] = [new Verdict(openPinned), el("div.diff-tables"), el("p.card.empty", {}, NO_PIN)];
  const result = difference.guard(el("div.column", {}, verdict.element, tables));

  async function refresh({ pin }, signal) {
    [empty.hidden, result.hidden, unpin.hidden] = [Boolean(pin), !pin, !pin];
    picker.show(await app.plans.load(signal));
    if (!pin) return;
    const reply = await difference.load(signal);
    const { a, b, changes, implied, memory_gib } = reply;
    const keys = Object.entries({ ...changes, ...implied });
    const facts = [`A, pinned: ${nameOf(a)}`, `B, in the panel: ${nameOf(b)}`];
    verdict.show({ ...reply, facts, fits: b.fits });
    const keyColumns = [
      { title: "What differs", cell: ([key]) => key },
      { title: "A", kind: "value", cell: ([, values]) => typed(values.a) },
      { title: "B", kind: "value", cell: ([, values]) => typed(values.b) },
    ];
    const time = durationsLike([a.step_ms, b.step_ms]);
    const cards = [
      keys.length ? table(keyColumns, keys) : el("p.empty", {}, "This is the pinned plan. Change the panel to see a difference."),
      partsTable("Mean rank's time", a.breakdown_ms, b.breakdown_ms, time),
      a.peak_memory_gib.concat(b.peak_memory_gib).some(Boolean) && partsTable("Fullest rank's peak", memory_gib.a, memory_gib.b, memory),
    ];
    fill(tables, cards.filter(Boolean).map((content) => el("section.card", {}, content)));
  }

  const controls = el("div.toolbar.controls", {}, el("label.inline", {}, "The panel's plan", app.plans.guard(picker.element)), pinButton(app, "Pin this plan"), unpin);
  return { title: "Diff", element: el("div.column.diff", {}, controls, empty, result), refresh };
}

/** Auto may not find the same plan twice, so its stored plan stands for it. */
function sourceOf({ plan_id, scenario }) {
  return plan_id ? { plan_id } : scenario;
}

function readPin(text) {
  try {
    return JSON.parse(text);
  } catch {
    throw new Problem({ detail: "The pinned plan in this link is cut short. Unpin it, and pin another.", status: 422 });
  }
}

function nameOf({ schedule, scenario: { model, pp = 1, tp = 1, dp = 1 } }) {
  return [typeof model === "string" && model, `pp ${pp} × tp ${tp} × dp ${dp}`, schedule].filter(Boolean).join(", ");
}

function partsTable(title, before, after, unit) {
  const sum = (parts) => Object.values(parts).reduce((total, value) => total + value, 0);
  const row = (name, a = 0, b = 0) => ({ name, a, b, by: Math.abs(b - a) > NOISE * sum(before) ? b - a : 0 });
  const parts = Object.keys({ ...before, ...after })
    .map((name) => row(name.replace("idle_", "idle: ").replaceAll("_", " "), before[name], after[name]))
    .filter(({ a, b }) => a || b)
    .sort((one, other) => Math.abs(other.by) - Math.abs(one.by));
  const rows = [...parts, row("total", sum(before), sum(after))];
  const largest = Math.max(...rows.map(({ by }) => Math.abs(by)));
  const bar = ({ by }) => {
    const mark = el("i", { class: by < 0 ? "less" : "more" });
    mark.style.width = `${(50 * Math.abs(by)) / largest}%`;
    return by !== 0 && el("div.change", { "aria-hidden": "true" }, mark);
  };
  const columns = [
    { title, cell: ({ name }) => name },
    { title: "A", kind: "number", cell: ({ a }) => unit(a) },
    { title: "B", kind: "number", cell: ({ b }) => unit(b) },
    { title: "B − A", kind: "number", cell: ({ by }) => by !== 0 && signed(by, unit) },
    { title: "Less or more", kind: "wide", cell: bar },
  ];
  return table(columns, rows, (each) => ({ class: each === rows.at(-1) && "total" }));
}
