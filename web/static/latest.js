// Keeps stale replies from overwriting newer ones.

/** Requests of which only the newest counts: starting one aborts the one before. */
export class Latest {
  #controller = new AbortController();

  start() {
    this.stop();
    this.#controller = new AbortController();
    return this.#controller.signal;
  }

  stop() {
    this.#controller.abort();
  }
}

export function wasAborted(error) {
  return error.name === "AbortError";
}
