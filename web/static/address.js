// The page's state lives in the URL's fragment, so a link reopens what its sender saw:
// #view=compare&model=llama3-70b&pp=4&slow_ranks={"2":1.3}

const PAGE_KEYS = ["view", "plan", "show", "run", "over", "gpus", "framework", "keep", "pin", "days"];

/** Returns {scenario, view, plan, ...}. Any key that is not the page's own is the scenario's. */
export function readAddress() {
  const entries = [...new URLSearchParams(location.hash.slice(1))];
  const ofPage = entries.filter(([key]) => PAGE_KEYS.includes(key));
  const ofScenario = entries.filter(([key]) => !PAGE_KEYS.includes(key));
  const scenario = Object.fromEntries(ofScenario.map(([key, text]) => [key, decode(text)]));
  return { ...Object.fromEntries(ofPage), scenario };
}

export function addressOf({ scenario, ...page }) {
  const entries = Object.entries({ ...page, ...scenario }).filter(([, value]) => value !== undefined);
  return `#${new URLSearchParams(entries.map(([key, value]) => [key, encode(value)]))}`.replaceAll("%2C", ",");
}

/** Reads one of the page's own keys as a list. */
export function listed(text) {
  return text?.split(",").filter(Boolean);
}

function encode(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

function decode(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
