// A place to drop files, which also opens the file dialog by click or keyboard.

import { el } from "./dom.js";

export function dropZone(text, onFiles, inputAttributes = {}) {
  const onchange = () => {
    if (input.files.length) onFiles([...input.files]);
    input.value = ""; // So that the same file can be chosen again.
  };
  const input = el("input", { type: "file", onchange, ...inputAttributes });
  const hovering = (isOver) => (event) => {
    event.preventDefault();
    zone.classList.toggle("over", isOver);
    if (event.type === "drop" && event.dataTransfer.files.length) onFiles([...event.dataTransfer.files]);
  };
  const dragging = { ondragover: hovering(true), ondragleave: hovering(false), ondrop: hovering(false) };
  const zone = el("label.drop", dragging, input, text);
  return zone;
}
