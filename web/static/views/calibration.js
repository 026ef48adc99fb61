// A device fitted to measured runs, which the panel can then use.

import { button, el, fill, prose } from "../dom.js";
import { unlessRefused, upload } from "../files.js";
import { durationsLike, memory, signedPercent } from "../format.js";
import { Result } from "../result.js";
import { save } from "../save.js";
import { requestJson } from "../service.js";
import { table } from "../table.js";

const FILE_NAME = "calibrated.json";

export function calibration(app) {
  const fitted = new Result(
    app,
    ({ calibrate, start }) => ({ runs: namesIn(calibrate), device: start }),
    (json, signal) => unlessRefused(requestJson("v1/calibrate", { json, signal })),
  );
  const asFile = ({ device }) => new File([JSON.stringify(device, null, 2)], FILE_NAME);
  const needsDevice = { refusal: (reply) => reply.refusal };
  const useIt = async (reply) => app.edit({ device: await upload(asFile(reply)) }, { view: "compare" });
  const onchange = () => app.update({ start: start.value || undefined });
  const start = el("select", { onchange });
  const [title, body] = [el("h3.grow"), el("div.column")];
  const head = el(
    "div.toolbar",
    {},
    title,
    el("label.inline", { title: "The device that the fit starts from" }, "Ran on", start),
    fitted.action(".primary", "Use the calibrated device", useIt, needsDevice),
    fitted.action("", "Download", (reply) => save(asFile(reply), FILE_NAME), needsDevice),
    button(".quiet", "Close", () => app.go({ calibrate: undefined, start: undefined })),
  );
  const element = el("section.card.padded.column.calibration", { hidden: true }, head, fitted.guard(body));

  async function refresh(state, signal) {
    element.hidden = !state.calibrate;
    if (element.hidden) return;
    title.textContent = `Calibrating with ${namesIn(state.calibrate).join(", ")}`;
    if (!start.length) {
      const { devices } = await requestJson("v1/presets", { signal });
      fill(start, new Option("the runs' own device", ""), Object.keys(devices).map((name) => new Option(name)));
    }
    start.value = state.start ?? "";
    const { refusal, summary, notes, runs } = await fitted.load(signal);
    if (refusal) return fill(body, el("p.bad", { role: "alert" }, prose(refusal)));
    const sentences = [...summary.map((it) => el("p", {}, it)), ...notes.map((it) => el("p.muted", {}, prose(it)))];
    fill(body, el("div.findings", {}, sentences), table(columns(runs), runs));
  }

  return { element, refresh };
}

function columns(runs) {
  const time = durationsLike(runs.map((run) => run.measured_step_ms ?? 0));
  const error = (title, key, help) => ({
    title,
    help,
    kind: "number",
    cell: (run) => run.measured_step_ms && signedPercent(run[key] / run.measured_step_ms - 1),
  });
  const measuredPeak = (run) => (run.out_of_memory ? "out of memory" : run.measured_peak_gib && memory(run.measured_peak_gib));
  return [
    { title: "Run", kind: "wide", cell: (run) => run.name },
    { title: "Measured", kind: "number", cell: (run) => run.measured_step_ms && time(run.measured_step_ms) },
    error("Error before", "before_step_ms"),
    error("After", "predicted_step_ms"),
    error("Left out", "left_out_step_ms", "With this run left out of the fit"),
    { title: "Measured peak", kind: "number", cell: measuredPeak },
    { title: "Predicted peak", kind: "number", cell: (run) => measuredPeak(run) && memory(run.predicted_peak_gib) },
  ];
}

/** The URL holds a JSON list of names, or one bare name. */
function namesIn(text = "[]") {
  try {
    return [JSON.parse(text)].flat();
  } catch {
    return [text];
  }
}
