// The bearer token, asked for when the service wants one. It lasts as long as the tab.

import { el } from "./dom.js";

const KEY = "pipeloom.token";
let asking = null;

export function storedToken() {
  return sessionStorage.getItem(KEY);
}

/** Resolves once a token is entered. Requests that are refused together share one dialog. */
export function askForToken() {
  asking ??= new Promise((resolve) => {
    const input = el("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
    const onclose = () => {
      if (!input.checkValidity()) return dialog.showModal(); // Nothing works without it.
      sessionStorage.setItem(KEY, input.value.trim());
      dialog.remove();
      asking = null;
      resolve();
    };
    const form = el(
      "form.column",
      { method: "dialog" },
      el("h3", {}, "This service needs its token"),
      storedToken() && el("p.bad", {}, "That token was refused."),
      el("label.field", {}, "Bearer token", input),
      el("button.primary", {}, "Connect"),
    );
    const dialog = document.body.appendChild(el("dialog.card", { onclose }, form));
    dialog.showModal();
  });
  return asking;
}
