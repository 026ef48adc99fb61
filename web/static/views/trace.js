// A dropped trace, explained and replayed.

import { button, el, fill, prose } from "../dom.js";
import { dropZone } from "../drop.js";
import { Latest, wasAborted } from "../latest.js";
import { requestJson } from "../service.js";
import { Stack } from "../stack.js";

export function traceAnalysis(app) {
  const latest = new Latest();
  const findings = el("section.card.padded.column", { "aria-live": "polite" });
  let [files, layout] = [[], {}];
  // What a trace may not say of itself.
  const inputs = ["pp", "tp", "layers"].map((name) => el("input.narrow", { name, inputmode: "numeric", placeholder: "as read" }));
  const onsubmit = (event) => {
    event.preventDefault();
    read(files);
  };
  const labelled = inputs.map((input) => el("label.inline", {}, input.name, input));
  const form = el("form.toolbar", { onsubmit }, el("span.muted", {}, "It ran with"), labelled, el("button", {}, "Read again"));

  function analyse(window, signal) {
    const body = new FormData();
    for (const file of files) body.append("files", file);
    return requestJson(`v1/analyze?${new URLSearchParams({ view: true, ...layout, ...window })}`, { body, signal });
  }

  const stack = new Stack({
    fetchWindow: async ({ title }, ...question) =>
      (await app.attempt(analyse(...question)))?.charts.find((chart) => chart.title === title),
  });
  const element = el("div.column.trace", { hidden: true }, findings, stack.element);

  function say(sentences, ...actions) {
    const title = el("h3.grow", {}, files.length === 1 ? files[0].name : `${files.length} traces`);
    const close = button(".quiet", "Close", () => (element.hidden = true));
    fill(findings, el("div.toolbar", {}, title, actions, close), el("div.findings", {}, sentences), form);
  }

  function onFiles(dropped) {
    form.reset();
    read(dropped);
  }

  async function read(chosen) {
    files = chosen;
    layout = Object.fromEntries(inputs.filter(({ value }) => value.trim()).map(({ name, value }) => [name, value.trim()]));
    [element.hidden, stack.element.hidden] = [false, true];
    say(el("p.muted", {}, "Reading…"));
    try {
      const { summary, notes, scenario, charts } = await analyse({}, latest.start());
      const compare = button(".primary", "Compare schedules on these times", () => app.open(scenario));
      say([...summary.map((sentence) => el("p", {}, sentence)), ...notes.map((note) => el("p.muted", {}, prose(note)))], compare);
      stack.element.hidden = false;
      stack.show(charts);
    } catch (error) {
      if (!wasAborted(error)) say(el("p.bad", {}, prose(error.message)));
    }
  }

  const text = [el("strong", {}, "Drop a trace to analyse it"), "Chrome or Kineto, one file or one per rank"];
  return { element, dropZone: dropZone(text, onFiles, { multiple: true, name: "traces" }) };
}
