// Hands a file to the browser's downloads.

import { el } from "./dom.js";

const KEEP_BLOB_MS = 60_000;

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_BLOB_MS);
}
