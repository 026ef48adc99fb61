// A menu that saves the chosen plan, or exports it for another framework.

import { button, el, fill } from "./dom.js";
import { save } from "./save.js";
import { request } from "./service.js";

const PLAN = { name: "plan", file_name: "plan.json", summary: "The plan, for pipeloom run" };

export function downloadMenu(app) {
  const notes = el("div.notes", { role: "status" });
  const menu = el("div.menu.card", { popover: true, onbeforetoggle: ({ newState }) => newState === "open" && open() });
  const toggle = app.plans.guard(el("button", { type: "button" }, "Download ▾"));
  toggle.popoverTargetElement = menu;

  function open() {
    const row = app.plans.chosen(app.plans.current);
    const item = (target) => {
      const refusal = row.refusals[target.name];
      const lines = [el("strong", {}, target.name), el("span.muted", {}, refusal ?? target.summary)];
      return button("", lines, () => app.attempt(download(target, row)), { disabled: Boolean(refusal) });
    };
    const head = [el("h3", {}, row.schedule), row.warning && el("p.warning", { role: "alert" }, row.warning)];
    fill(menu, el("div.head", {}, head), [PLAN, ...app.choices.exports].map(item), fill(notes));
    const { bottom, right } = toggle.getBoundingClientRect();
    Object.assign(menu.style, { top: `${bottom + 4}px`, right: `${innerWidth - right}px` });
  }

  async function download({ name, file_name }, row) {
    const id = row.plan_id;
    const [path, json] = id ? [`v1/plans/${id}/export`] : ["v1/export", row.scenario];
    const response = await request(`${path}?to=${name}`, { json });
    save(await response.blob(), file_name);
    const sentences = JSON.parse(response.headers.get("Pipeloom-Notes") ?? "[]");
    fill(notes, sentences.map((sentence) => el("p", {}, sentence)));
    if (!sentences.length) menu.hidePopover();
  }

  app.addEventListener("change", () => menu.matches(":popover-open") && menu.hidePopover()); // It lists one plan.
  return el("div", {}, toggle, menu);
}
