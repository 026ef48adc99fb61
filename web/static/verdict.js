// The answer, in a sentence at the top of a view.

import { el, fill, prose } from "./dom.js";

export class Verdict {
  #text = el("div.grow", { "aria-live": "polite" });

  /** `actions` stay beside the text as it changes. */
  constructor(...actions) {
    this.element = el("section.verdict", {}, this.#text, el("div.toolbar", {}, actions));
  }

  show({ verdict, fits = true, facts = [], notes = [], warning = null }) {
    // "Pick ZBV: at ..." opens with the answer, and goes on with the reasons.
    const [, answer, reasons] = verdict.match(/^([^:]{1,80}:)(.*)$/s) ?? [null, "", verdict];
    this.element.classList.toggle("bad-news", !fits);
    fill(
      this.#text,
      el("h2", {}, el("strong", {}, answer), reasons),
      el("p.facts", {}, facts.join("  ·  ")),
      warning && el("p.warning", {}, warning),
      notes.map((note) => el("p.note", {}, prose(note))),
    );
  }
}
