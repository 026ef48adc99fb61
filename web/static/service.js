// Talks to the service that served this page, and to nothing else.

import { askForToken, storedToken } from "./token.js";

const GATEWAY_STATUSES = [502, 503, 504]; // What a proxy says while the service is away.

/** A refusal by the service. `key` names the scenario key at fault, when there is one. */
export class Problem extends Error {
  constructor({ detail, key = null, commands = {}, status = null }) {
    super(detail);
    Object.assign(this, { key, commands, status });
  }
}

/** No answer came from the service itself, so the same request is worth another try. */
class Unreachable extends Problem {
  unreachable = true;

  constructor() {
    super({ detail: "The service does not answer. Is pipeloom serve still running?" });
  }
}

/** Without `method`, a GET, or a POST of `json` or `body`. Paths are relative, so a proxy may add a prefix. */
export async function request(path, { json, body, method, signal, headers = {} } = {}) {
  const payload = json === undefined ? body : JSON.stringify(json);
  const type = payload instanceof FormData || payload === undefined ? {} : { "Content-Type": "application/json" };
  for (;;) {
    const token = storedToken();
    const response = await fetch(path, {
      method: method ?? (payload === undefined ? "GET" : "POST"),
      headers: { ...type, ...headers, ...(token && { Authorization: `Bearer ${token}` }) },
      body: payload,
      signal,
    }).catch(() => cutOff(signal));
    if (response.ok) return response;
    if (response.status !== 401) throw await problemIn(response, signal);
    if (token === storedToken()) await askForToken();
  }
}

export async function requestJson(path, options = {}) {
  const reply = await (await request(path, options)).json().catch(() => cutOff(options.signal));
  options.signal?.throwIfAborted();
  return reply;
}

/** `plan_id` names the scenario's stored plan, which is then shown and not made again. */
export function requestView(name, scenario, options, signal, plan_id) {
  return requestJson(`v1/views/${name}`, { json: { scenario, options, plan_id }, signal });
}

/** Yields server-sent events as {name, data}. EventSource could not send the token. */
export async function* requestEvents(path, signal) {
  const reader = (await request(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => cutOff(signal));
  let unread = "";
  for (let chunk = await read(); !chunk.done; chunk = await read()) {
    const events = (unread + chunk.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      signal.throwIfAborted();
      const [name, data] = [/^event: (.*)$/m, /^data: (.*)$/m].map((field) => event.match(field)?.[1]);
      if (data) yield { name, data: JSON.parse(data) };
    }
  }
}

function cutOff(signal) {
  signal?.throwIfAborted();
  throw new Unreachable();
}

async function problemIn(response, signal) {
  const document = await response.json().catch(() => ({}));
  signal?.throwIfAborted();
  const { status } = response;
  if (!document.detail && GATEWAY_STATUSES.includes(status)) return new Unreachable();
  return new Problem({ detail: `The service answered with status ${status}.`, ...document, status });
}
