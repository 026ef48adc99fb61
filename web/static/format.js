// Formats the few numbers that the server does not.

export function duration(ms, digits = 4) {
  const [value, unit] = ms >= 10_000 ? [ms / 1000, "s"] : ms && ms < 0.1 ? [ms * 1000, "µs"] : [ms, "ms"];
  return `${value.toLocaleString("en", { maximumSignificantDigits: digits })} ${unit}`;
}

export function signedPercent(share) {
  return `${share < 0 ? "−" : "+"}${Math.abs(100 * share).toFixed(1)}%`;
}
