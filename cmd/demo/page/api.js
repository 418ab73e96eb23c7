// Calls to the demo. None throws: a request that gets no response has the code 0.

import { text } from "./text.js";

// The demo gives up on a request after 10 s, and on a decision much sooner.
const sendMillis = 15000;
const askMillis = 4000;

async function call({ method = "GET", path, body }, secret, millis) {
  const headers = { "Accept-Language": text.code };
  if (secret) headers["X-API-Key"] = secret;
  if (body) headers["Content-Type"] = "application/json";
  try {
    const response = await fetch(path, { method, headers, body, cache: "no-store", signal: AbortSignal.timeout(millis) });
    const content = await response.text();
    return {
      ok: response.ok,
      code: response.status,
      status: `${response.status} ${response.statusText}`,
      headers: response.headers,
      content,
      json: response.headers.get("Content-Type")?.includes("json") ? JSON.parse(content) : undefined,
      outcome: outcomeOf(response),
    };
  } catch {
    return { ok: false, code: 0, outcome: "failed" };
  }
}

function outcomeOf({ ok, status, headers }) {
  if (status === 429 || status === 403) return "denied";
  if (!ok) return "failed";
  return headers.has("X-RateLimit-Burst-Remaining") ? "burst" : "admitted";
}

export const callRoute = (route, secret) => call(route, secret, sendMillis);

export const createKey = (fields) => call({ method: "POST", path: "/demo/keys", body: JSON.stringify(fields) }, undefined, askMillis);

export const readOverview = (secret) => call({ path: "/demo/budgets" }, secret, askMillis);
