// Reads and edits a scenario by dotted key, such as costs.p2p_ms. An edit returns a copy.

const ONE_OR_THE_OTHER = {
  micro_batches: "global_batch_size",
  global_batch_size: "micro_batches",
};

export function valueAt(scenario, key) {
  return key.split(".").reduce((table, name) => table?.[name], scenario);
}

/** `undefined` unsets the key. */
export function withValue(scenario, key, value) {
  const [name, inner] = key.split(".");
  const edited = { ...scenario, [name]: inner ? withValue(scenario[name] ?? {}, inner, value) : value };
  if (edited[name] === undefined) delete edited[name];
  else delete edited[ONE_OR_THE_OTHER[name]];
  return edited;
}

export function withValues(scenario, changes) {
  return Object.entries(changes).reduce((edited, [key, value]) => withValue(edited, key, value), scenario);
}

/** Returns what gives the scenario its times: "model" or "costs". */
export function sourceOf(scenario) {
  return scenario.model && !scenario.costs ? "model" : "costs";
}
