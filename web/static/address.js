// The page's state lives in the URL's fragment, so a link reopens what its sender saw:
// #view=compare&model=llama3-70b&pp=4&slow_ranks={"2":1.3}

const PAGE_KEYS = [
  ...["view", "for", "suggested", "aside"], // The panel's.
  ...["plan", "show", "best", "traffic", "over", "gpus", "keep"], // From Compare to Search.
  ...["pin", "days", "counts", "run", "import", "approximate", "calibrate", "start"],
];

/** Returns {scenario, view, plan, ...}. Any key that is not the page's own is the scenario's. */
export function readAddress() {
  const entries = [...new URLSearchParams(location.hash.slice(1))];
  // Earlier releases wrote `for` as `framework`, ahead of the scenario's keys.
  const first = entries.find(([key]) => !PAGE_KEYS.includes(key));
  if (first?.[0] === "framework" && first !== entries.at(-1) && /^(megatron|torch|paddle)$/.test(first[1])) first[0] = "for";
  const ofPage = entries.filter(([key]) => PAGE_KEYS.includes(key));
  const ofScenario = entries.filter(([key]) => !PAGE_KEYS.includes(key));
  const scenario = Object.fromEntries(ofScenario.map(([key, text]) => [key, decode(text)]));
  return { ...Object.fromEntries(ofPage), scenario };
}

export function addressOf({ scenario: { framework, ...scenario }, view, ...page }) {
  const keys = Object.entries({ ...scenario, framework }).map(([key, value]) => [key, encode(value)]);
  const entries = [...Object.entries({ view, ...page }), ...keys].filter(([, text]) => text !== undefined);
  return `#${new URLSearchParams(entries)}`.replaceAll("%2C", ",");
}

/** Reads one of the page's own keys as a list. */
export function listed(text) {
  return text?.split(",").filter(Boolean);
}

/** Reads one of the page's own keys as a table. */
export function tabled(text) {
  const value = decode(text);
  return value?.constructor === Object ? value : {};
}

function encode(value) {
  return typeof value === "string" && decode(value) === value ? value : JSON.stringify(value);
}

function decode(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
