// Steps that really ran: launch a plan, watch it, or drop a trace from elsewhere.

import { button, el, fill } from "../dom.js";
import { requestJson } from "../service.js";
import { table } from "../table.js";
import { launcher } from "./launch.js";
import { RunDetail } from "./run.js";
import { describe, hasEnded, statusBadge } from "./run-facts.js";
import { traceAnalysis } from "./trace.js";

const [LISTED_AT_A_TIME, MOST_LISTED] = [20, 500];
const POLL_MS = 1500;
const NO_RUNS = [
  "No runs yet. Each one shows its progress here, and then its measured step over the predicted one.",
  "Rehearse needs no GPU: real ranks pass real messages, and each job sleeps for its predicted time.",
  "Train runs the model itself, if it fits this machine.",
];

export function runsView(app) {
  const launch = launcher(app);
  const trace = traceAnalysis(app);
  const detail = new RunDetail(app);
  const list = el("section.card.run-list");
  let [listedAs, limit] = [null, LISTED_AT_A_TIME];
  const older = button(".link", "Older runs", () => {
    limit += LISTED_AT_A_TIME;
    app.update({});
  });

  function showList({ items: runs, next_cursor }, selected) {
    const key = JSON.stringify([runs.map(({ id, status }) => [id, status]), selected]);
    if (key === listedAs) return; // Drawing it again would take the keyboard's focus away.
    listedAs = key;
    const columns = [
      { title: "Run", cell: (run) => button(".link", run.id) },
      { title: "Status", cell: statusBadge },
      ...["Kind", "Schedule", "Created"].map((title) => ({ title, cell: (run) => describe(run)[title] })),
      ...["Ranks", "Measured", "Predicted", "Difference"].map((title) => ({
        title,
        kind: "number",
        cell: (run) => describe(run)[title],
      })),
    ];
    const clickable = ({ id }) => ({ class: `opens ${id === selected ? "best" : ""}`, onclick: () => app.update({ run: id }) });
    const empty = el("div.empty", {}, NO_RUNS.map((line) => el("p", {}, line)));
    const scrolled = list.firstChild?.scrollTop;
    fill(list, runs.length ? table(columns, runs, clickable) : empty);
    if (next_cursor && limit < MOST_LISTED) list.firstChild.append(el("div.table-foot", {}, older));
    list.firstChild.scrollTop = scrolled;
  }

  /** Lists the runs, and goes on doing so while any is under way and this view is open. */
  async function keepListing(selected, signal) {
    const page = await requestJson(`v1/runs?limit=${limit}`, { signal });
    const { items } = page;
    showList(page, selected ?? items[0]?.id);
    if (!items.every(hasEnded)) setTimeout(() => app.attempt(keepListing(selected, signal)), POLL_MS);
    return items;
  }

  async function refresh(state, signal) {
    const [newest] = await keepListing(state.run, signal);
    detail.watch(state.run ?? newest?.id);
    launch.show(await app.plans.load(signal));
  }

  const top = el("div.run-top", {}, launch.element, trace.dropZone);
  const element = el("div.column", {}, top, launch.refusal, trace.element, list, detail.element);
  return { title: "Runs", element, refresh };
}
