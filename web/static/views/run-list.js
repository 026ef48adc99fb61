// The service's runs, whoever started them, kept up to date.

import { button, el, fill } from "../dom.js";
import { durationsLike } from "../format.js";
import { pause, poll } from "../recovery.js";
import { requestJson } from "../service.js";
import { table } from "../table.js";
import { describe, statusBadge } from "./run-facts.js";

const [LISTED_AT_A_TIME, MOST_LISTED] = [20, 500];
const POLL_MS = 1500;
const NO_RUNS = [
  "No runs yet. Each one shows its progress here, and then its measured step over the predicted one.",
  "Rehearse needs no GPU: real ranks pass real messages, and each job sleeps for its predicted time.",
  "Train runs the model itself, if it fits this machine.",
];

/** `onList(runs)` is called with each list, and returns the id of the run to mark. */
export function runList(app, onList) {
  const element = el("section.card.run-list");
  let [listedAs, limit] = [null, LISTED_AT_A_TIME];
  const older = button(".link", "Older runs", () => {
    limit += LISTED_AT_A_TIME;
    app.update({});
  });

  async function list(signal) {
    const { items: runs, next_cursor } = await requestJson(`v1/runs?limit=${limit}`, { signal });
    const selected = onList(runs);
    const key = JSON.stringify([runs.map(({ id, status, job_id }) => [id, status, job_id]), selected]);
    if (key === listedAs) return; // Drawing it again would take the keyboard's focus away.
    listedAs = key;
    const clickable = ({ id }) => ({ class: `opens ${id === selected ? "best" : ""}`, onclick: () => app.update({ run: id }) });
    const scrolled = element.firstChild?.scrollTop;
    fill(element, runs.length ? table(columns(runs), runs, clickable) : el("div.empty", {}, NO_RUNS.map((line) => el("p", {}, line))));
    if (next_cursor && limit < MOST_LISTED) element.firstChild.append(el("div.table-foot", {}, older));
    element.firstChild.scrollTop = scrolled;
  }

  /** Lists the runs, and goes on doing so until `signal` aborts. */
  async function keepListing(signal) {
    await list(signal);
    app.attempt(pause(POLL_MS, signal).then(() => poll(() => list(signal), POLL_MS, signal)));
  }

  return { element, keepListing };
}

function columns(runs) {
  const time = durationsLike(runs.map(({ result }) => result?.measured_step_ms ?? 0));
  const fact = (title, key, kind) => ({ title, kind, cell: (run) => describe(run)[key] });
  return [
    { title: "Run", kind: "clipped", cell: (run) => button(".link", run.name ?? run.id, null, { title: run.name }) },
    { title: "Status", cell: statusBadge },
    fact("Kind", "kind"),
    fact("Model", "model", "clipped"),
    fact("Layout", "layout"),
    fact("Batch", "batch", "number"),
    { title: "Schedule", kind: "clipped", cell: (run) => run.schedule },
    { title: "Slurm job", cell: (run) => run.job_id },
    { title: "Step", help: "As measured", kind: "number", cell: ({ result }) => result?.measured_step_ms > 0 && time(result.measured_step_ms) },
    fact("vs predicted", "difference", "number"),
    fact("Created", "created"),
  ];
}
