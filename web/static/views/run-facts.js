// What the list of runs and a run's own card both say about it.

import { el } from "../dom.js";
import { duration, signedPercent } from "../format.js";

export function hasEnded({ status }) {
  return status !== "queued" && status !== "running";
}

export function statusBadge({ status }) {
  return el("span.badge.status", { "data-status": status }, status);
}

/** Returns facts by their titles. Those of the result are missing until there is one. */
export function describe({ schedule, request, ranks, created_at, result }) {
  const { measured_step_ms: measured, predicted_step_ms: predicted } = result ?? {};
  return {
    Kind: request.rehearse ? "rehearsal" : request.eval ? "evaluation" : "training",
    Schedule: schedule,
    Created: new Date(created_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
    Ranks: `${ranks}`,
    Measured: measured && duration(measured),
    Predicted: predicted && duration(predicted),
    Difference: measured && predicted && signedPercent(measured / predicted - 1),
  };
}
