// Talks to the service that served this page, and to nothing else.

import { askForToken, storedToken } from "./token.js";

/** A refusal by the service. `key` names the scenario key at fault, when there is one. */
export class Problem extends Error {
  constructor({ detail, key = null, commands = {} }) {
    super(detail);
    Object.assign(this, { key, commands });
  }
}

/** A GET, or a POST of `json` or `body`. Paths are relative, so a proxy may add a prefix. */
export async function request(path, { json, body, signal, headers = {} } = {}) {
  const payload = json === undefined ? body : JSON.stringify(json);
  const type = payload instanceof FormData || payload === undefined ? {} : { "Content-Type": "application/json" };
  for (;;) {
    const token = storedToken();
    const response = await fetch(path, {
      method: payload === undefined ? "GET" : "POST",
      headers: { ...type, ...headers, ...(token && { Authorization: `Bearer ${token}` }) },
      body: payload,
      signal,
    }).catch(() => {
      signal?.throwIfAborted();
      throw new Problem({ detail: "The service does not answer. Is pipeloom serve still running?" });
    });
    if (response.ok) return response;
    if (response.status !== 401) throw await problemIn(response, signal);
    if (token === storedToken()) await askForToken();
  }
}

export async function requestJson(path, options = {}) {
  const reply = await (await request(path, options)).json();
  options.signal?.throwIfAborted();
  return reply;
}

/** `plan_id` names the scenario's stored plan, which is then shown and not made again. */
export function requestView(name, scenario, options, signal, plan_id) {
  return requestJson(`v1/views/${name}`, { json: { scenario, options, plan_id }, signal });
}

/** Returns `requestView` for one view, which repeats its last reply while the request is unchanged. */
export function remembering(name) {
  let last = null;
  return async (scenario, options, signal) => {
    const question = JSON.stringify([scenario, options]);
    if (question !== last?.question) last = { question, reply: await requestView(name, scenario, options, signal) };
    return last.reply;
  };
}

/** Yields server-sent events as {name, data}. EventSource could not send the token. */
export async function* requestEvents(path, signal) {
  const reader = (await request(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const events = (unread + chunk.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      signal.throwIfAborted();
      const [name, data] = [/^event: (.*)$/m, /^data: (.*)$/m].map((field) => event.match(field)?.[1]);
      if (data) yield { name, data: JSON.parse(data) };
    }
  }
}

async function problemIn(response, signal) {
  const document = await response.json().catch(() => ({}));
  signal?.throwIfAborted();
  return new Problem({ detail: `The service answered with status ${response.status}.`, ...document });
}
