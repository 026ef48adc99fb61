// Polling and event streams that outlast a restart of the service or a break in the network.

import { requestEvents } from "./service.js";

const [FIRST_WAIT_MS, LONGEST_WAIT_MS] = [250, 2000];

/** Says "change" when `lost` does, which the page shows. */
export const connection = Object.assign(new EventTarget(), { lost: false });

/** Returns what `work()` does, after as many tries as it takes to reach the service. */
export async function untilAnswered(work, signal) {
  for (let waitMs = FIRST_WAIT_MS; ; waitMs = Math.min(2 * waitMs, LONGEST_WAIT_MS)) {
    try {
      const reply = await work();
      setLost(false);
      return reply;
    } catch (error) {
      signal?.throwIfAborted();
      setLost(Boolean(error.unreachable));
      if (!error.unreachable) throw error;
    }
    await pause(waitMs, signal);
  }
}

/** Calls `work()` now and every `everyMs`, until `signal` aborts. Only a refusal ends it early. */
export async function poll(work, everyMs, signal) {
  for (;;) {
    await untilAnswered(work, signal);
    await pause(everyMs, signal);
  }
}

/**
 * Passes a stream's events to `onEvent({name, data})`, and connects again until `isOver()`.
 * Each connection replays the stream from its start, so `onStart()` comes before its first event.
 */
export async function follow(path, { onStart, onEvent, isOver }, signal) {
  const read = async () => {
    let isFirst = true;
    for await (const event of requestEvents(path, signal)) {
      setLost(false);
      if (isFirst) onStart?.();
      isFirst = false;
      onEvent(event);
    }
  };
  for (await untilAnswered(read, signal); !isOver(); await untilAnswered(read, signal)) {
    await pause(FIRST_WAIT_MS, signal);
  }
}

export async function pause(ms, signal) {
  await new Promise((resolve) => setTimeout(resolve, ms));
  signal?.throwIfAborted();
}

function setLost(lost) {
  if (lost === connection.lost) return;
  connection.lost = lost;
  connection.dispatchEvent(new Event("change"));
}
