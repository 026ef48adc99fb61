// Formats the few numbers that the server does not.

const WAIT_UNITS = [[86_400, "days"], [3600, "hours"], [60, "minutes"], [1, "seconds"]];

export function duration(ms, digits = 4) {
  const [value, unit] = ms >= 10_000 ? [ms / 1000, "s"] : ms && ms < 0.1 ? [ms * 1000, "µs"] : [ms, "ms"];
  return `${value.toLocaleString("en", { maximumSignificantDigits: digits })} ${unit}`;
}

export function signedPercent(share) {
  return `${share < 0 ? "−" : "+"}${Math.abs(100 * share).toFixed(1)}%`;
}

/** Returns a format in the one unit that suits all of a column's times. */
export function durationsLike(times) {
  const [scale, unit] = Math.max(...times) >= 10_000 ? [1000, "s"] : [1, "ms"];
  return (ms) => `${significant(ms / scale, 4)} ${unit}`;
}

/** A wait, such as "about 14 hours". */
export function longDuration(seconds) {
  const [size, unit] = WAIT_UNITS.find(([length]) => seconds >= 2 * length) ?? WAIT_UNITS.at(-1);
  return seconds < 2 ? "under 2 seconds" : `about ${significant(seconds / size, 2)} ${unit}`;
}

export function memory(gib) {
  return gib && gib < 0.1 ? `${significant(gib * 1024, 3)} MiB` : `${significant(gib, 3)} GiB`;
}

export function bytes(count) {
  const power = Math.min(3, Math.floor(Math.log2(count || 1) / 10));
  return `${significant(count / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export function signed(value, format) {
  return `${value < 0 ? "−" : "+"}${format(Math.abs(value))}`;
}

export function moment(timestamp) {
  return new Date(timestamp).toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
}

/** A scenario's value, much as a YAML file has it. */
export function typed(value) {
  if (value === null || typeof value !== "object") return `${value ?? "unset"}`;
  if (Array.isArray(value)) return `[${value.map(typed).join(", ")}]`;
  return `{${Object.entries(value).map(([key, inner]) => `${key}: ${typed(inner)}`).join(", ")}}`;
}

function significant(value, digits) {
  return value.toLocaleString("en", { maximumSignificantDigits: digits });
}
