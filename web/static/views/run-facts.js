// What the list of runs and a run's own card both say about it.

import { el } from "../dom.js";
import { moment, signedPercent } from "../format.js";

export function hasEnded({ status }) {
  return status !== "queued" && status !== "running";
}

export function statusBadge({ status }) {
  return el("span.badge.status", { "data-status": status }, status);
}

export function pathOf(id) {
  return `v1/runs/${encodeURIComponent(id)}`;
}

/** Returns facts in words. `difference` is missing until there is a result. */
export function describe({ model, layout, global_batch_size, request, created_at, result }) {
  const { measured_step_ms: measured, predicted_step_ms: predicted } = result ?? {};
  const axes = Object.entries(layout).filter(([axis, size]) => size > 1 || axis === "pp");
  return {
    kind: request.rehearse ? "rehearsal" : request.eval ? "evaluation" : "training",
    model: model === "inline" ? "inline model" : (model ?? "direct costs"),
    layout: axes.map(([axis, size]) => `${axis} ${size}`).join(", "),
    batch: global_batch_size.toLocaleString("en"),
    created: moment(created_at),
    difference: measured && predicted ? signedPercent(measured / predicted - 1) : null,
  };
}
