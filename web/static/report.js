// The self-contained report: a comparison whose data is in the page.

import { Comparison } from "./comparison.js";
import { el } from "./dom.js";
import { themeButton } from "./theme.js";

const report = JSON.parse(document.getElementById("data").textContent);
const show = (schedules) => comparison.show(report, report.charts, schedules);
const comparison = new Comparison({ onToggle: show });
const scenario = el(
  "details.card.padded",
  {},
  el("summary", {}, `The scenario of ${report.rows[0].schedule}, which pipeloom plan takes as a file`),
  el("pre", {}, JSON.stringify(report.scenario, null, 2)),
);

document.querySelector("header").append(themeButton());
document.querySelector("main").append(comparison.element, scenario);
show(report.shown);
