// A menu that saves the chosen plan, or exports it for another framework.

import { button, el, fill } from "./dom.js";
import { request } from "./service.js";

const PLAN = { name: "plan", file_name: "plan.json", summary: "The plan, for pipeloom run" };
const KEEP_BLOB_MS = 60_000;

export function downloadMenu(app) {
  const notes = el("div.notes", { role: "status" });
  const menu = el("div.menu.card", { popover: true, onbeforetoggle: ({ newState }) => newState === "open" && open() });
  const toggle = el("button", { type: "button" }, "Download ▾");
  toggle.popoverTargetElement = menu;

  function open() {
    const row = app.plans.chosen(app.plans.current);
    const item = (target) => {
      const refusal = row.refusals[target.name];
      const lines = [el("strong", {}, target.name), el("span.muted", {}, refusal ?? target.summary)];
      return button("", lines, () => app.attempt(download(target, row)), { disabled: Boolean(refusal) });
    };
    fill(menu, [PLAN, ...app.choices.exports].map(item), fill(notes));
    const { bottom, right } = toggle.getBoundingClientRect();
    Object.assign(menu.style, { top: `${bottom + 4}px`, right: `${innerWidth - right}px` });
  }

  async function download({ name, file_name }, row) {
    const id = row.plan_id;
    const [path, json] = id ? [`v1/plans/${id}/export`] : ["v1/export", row.scenario];
    const response = await request(`${path}?to=${name}`, { json });
    const href = URL.createObjectURL(await response.blob());
    el("a", { href, download: file_name }).click();
    setTimeout(() => URL.revokeObjectURL(href), KEEP_BLOB_MS);
    const sentences = JSON.parse(response.headers.get("Pipeloom-Notes") ?? "[]");
    fill(notes, sentences.map((sentence) => el("p", {}, sentence)));
    if (!sentences.length) menu.hidePopover();
  }

  return app.plans.guard(el("div", {}, toggle, menu));
}
