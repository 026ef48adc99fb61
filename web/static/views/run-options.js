// The options of a training run: its data, validation and export. LoRA changes the plan, so it is in the panel.

import { el, fill, option, prose } from "../dom.js";
import { dropZone } from "../drop.js";
import { listFiles, upload } from "../files.js";

const DATA_FILE = /\.(jsonl|txt|md|npy|bin)$/i;

export function trainingOptions() {
  const text = (name, placeholder) => el("input", { name, placeholder });
  const check = (name) => el("input", { name, type: "checkbox" });
  const controls = {
    data: el("select", { name: "data" }),
    val_data: el("select", { name: "val_data" }),
    val_share: text("val_share", "none"),
    val_every: text("val_every", "at the end"),
    lr: text("lr", "by width"),
    checkpoint_every: text("checkpoint_every", "at the end"),
    pack: check("pack"),
    export: check("export"),
    export_dtype: el("select", { name: "export_dtype" }, option("", "fp32"), option("bf16"), option("fp16")),
  };
  const titles = {
    data: "Data",
    val_data: "Validation data",
    val_share: "Or validate on a share",
    val_every: "Validate every",
    lr: "Learning rate",
    checkpoint_every: "Save every",
    pack: "Pack samples",
    export: "Export the model",
    export_dtype: "Export as",
  };
  const valueOf = (key) => (controls[key].type === "checkbox" ? controls[key].checked : controls[key].value.trim());
  // An option is shown, and sent, only where it applies.
  const applies = {
    val_data: () => valueOf("data"),
    val_share: () => valueOf("data") && !valueOf("val_data"),
    val_every: () => valueOf("data") && (valueOf("val_data") || valueOf("val_share")),
    pack: () => /\.jsonl$/i.test(valueOf("data")),
    export_dtype: () => valueOf("export"),
  };
  const labels = Object.fromEntries(
    Object.entries(controls).map(([key, control]) => [
      key,
      control.type === "checkbox" ? el("label.inline", { title: key }, control, titles[key]) : el("label.field", { title: key }, titles[key], control),
    ]),
  );
  const values = () =>
    Object.fromEntries(Object.keys(controls).flatMap((key) => (valueOf(key) && !labels[key].hidden ? [[key, valueOf(key)]] : [])));
  const [chosen, status] = [el("span"), el("p", { role: "status" })];
  const dropped = new Set(); // These are data whatever their names end in.
  let uploading = 0;

  function sync() {
    for (const [key, isShown] of Object.entries(applies)) labels[key].hidden = !isShown();
    const words = Object.entries(values()).map(([key, value]) => (value === true ? key : `${key} ${value}`));
    chosen.textContent = `: ${words.join(", ") || "seeded tokens, no export"}`;
  }

  async function refresh(signal) {
    const names = (await listFiles(signal)).map(({ name }) => name).filter((name) => DATA_FILE.test(name) || dropped.has(name));
    for (const [select, unset] of [[controls.data, "seeded tokens"], [controls.val_data, "none"]]) {
      const { value } = select; // A deleted file stays chosen, and the service then names it.
      fill(select, option("", unset), [...new Set([...names, value])].filter(Boolean).map((name) => option(name))).value = value;
    }
    sync();
  }

  async function onFiles([file]) {
    uploading++;
    fill(status, `Uploading ${file.name}…`).className = "hint";
    try {
      const name = await upload(file);
      dropped.add(name);
      await refresh();
      if (controls.data.value) fill(status, `Choose ${name} as the data or the validation data.`);
      else [controls.data.value, status.textContent] = [name, ""];
      sync();
    } catch (error) {
      fill(status, prose(error.message)).className = "bad";
    } finally {
      uploading--;
    }
  }

  /** Marks the option that the service has refused, if it is one of these. */
  function blame(key) {
    for (const [each, control] of Object.entries(controls)) control.setAttribute("aria-invalid", each === key);
    if (key in controls) element.open = true;
  }

  const drop = dropZone([el("strong", {}, "Drop data"), "JSON Lines, text or tokens"], onFiles, { name: "data-file" });
  const body = el("div.options", { oninput: sync }, drop, el("div.toolbar", {}, Object.values(labels), el("span.hint", {}, "To fine-tune with LoRA, set its rank in the panel.")));
  const element = el("details.card.padded.training", {}, el("summary", {}, "Training options", chosen), body, status);
  sync();
  return { element, values, refresh, blame, isUploading: () => uploading > 0 };
}
