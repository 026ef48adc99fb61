// Reads and edits a scenario by dotted key, such as costs.p2p_ms. An edit returns a copy.

// Two ways to say one thing. Setting a key clears those that it replaces.
const REPLACES = new Map([
  ["micro_batches", ["global_batch_size"]],
  ["global_batch_size", ["micro_batches"]],
]);

export function valueAt(scenario, key) {
  return key.split(".").reduce((table, name) => table?.[name], scenario);
}

/** `undefined` or `null` unsets the key. */
export function withValue(scenario, key, value) {
  const [name, inner] = key.split(".");
  const edited = { ...scenario, [name]: inner ? withValue(scenario[name] ?? {}, inner, value) : value };
  if ((edited[name] ?? null) === null) delete edited[name];
  else for (const replaced of REPLACES.get(name) ?? []) delete edited[replaced];
  return edited;
}

export function withValues(scenario, changes) {
  return Object.entries(changes).reduce((edited, [key, value]) => withValue(edited, key, value), scenario);
}

/** Returns about how many forward jobs a step has, which is what its simulation costs. */
export function sizeOf({ pp = 1, dp = 1, micro_batch_size = 1, micro_batches = 4 * pp, global_batch_size }) {
  return pp * (global_batch_size ? global_batch_size / dp / micro_batch_size : micro_batches);
}

export function isAuto({ schedule }) {
  return /^auto$/i.test(schedule);
}

/** Returns the kind of scenario: "inference", or training on a "model" or on direct "costs". */
export function sourceOf(scenario) {
  if (/^inference$/i.test(scenario.mode)) return "inference";
  return scenario.model && !scenario.costs ? "model" : "costs";
}
