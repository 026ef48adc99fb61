// Light or dark: the system's choice, until the user makes one.

import { button } from "./dom.js";

const KEY = "pipeloom.theme";
const root = document.documentElement;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

/** Fires "change" when figures must be painted again. */
export const theme = new EventTarget();

export function themeButton() {
  const apply = () => {
    root.dataset.theme = localStorage.getItem(KEY) ?? (prefersDark.matches ? "dark" : "light");
    toggle.textContent = root.dataset.theme === "dark" ? "Light" : "Dark";
    theme.dispatchEvent(new Event("change"));
  };
  const flip = () => {
    localStorage.setItem(KEY, root.dataset.theme === "dark" ? "light" : "dark");
    apply();
  };
  const toggle = button(".quiet", "", flip, { title: "Switch between light and dark" });
  prefersDark.addEventListener("change", apply);
  apply();
  return toggle;
}
