// The page's key, and what the demo last said of it.

import { createKey, readOverview } from "./api.js";
import { recall, remember } from "./storage.js";
import { Traffic } from "./traffic.js";

const sample = { id: "key_123", workspace: "acme" };

export const session = {
  fields: { ...sample, ...recall("key") }, // of the key in use
  overview: undefined,
  readAt: 0,
  traffic: undefined,
  reachable: true,
  restart: undefined, // "database" or "profile", once the demo has come back with another
  keyProblem: "",
};

let secret;
let wanted = session.fields; // a key that is still to be created

// askForKey takes effect with the next sync that reaches the demo.
export function askForKey(fields) {
  wanted = fields;
  session.restart = undefined;
}

// sync brings the session up to date. After a failure, the next call carries on.
export async function sync() {
  session.reachable = (await createWantedKey()) && (await read());
  if (!session.reachable) session.traffic?.stopFloods();
}

async function createWantedKey() {
  const fields = wanted;
  if (!fields) return true;
  const reply = await createKey(fields);
  const refusal = reply.code < 500 && reply.json?.error?.message;
  if (!reply.ok && !refusal) return false;
  if (wanted === fields) wanted = undefined;

  session.keyProblem = refusal || "";
  if (reply.ok) {
    secret = reply.json.secret;
    remember("key", (session.fields = fields));
    startTraffic();
  } else if (!secret && fields !== sample) {
    // The remembered key is no longer valid.
    wanted = sample;
    return createWantedKey();
  }
  return true;
}

async function read({ retry = true } = {}) {
  const reply = await readOverview(secret);
  if (reply.code === 401 && retry) {
    // Secrets are signed with a key from the database, so this is another database.
    session.restart = "database";
    wanted ??= session.fields;
    return (await createWantedKey()) && read({ retry: false });
  }
  if (!reply.ok || !reply.json) return false;

  if (session.overview && session.overview.profile !== reply.json.profile) {
    session.restart = "profile";
    startTraffic();
  }
  session.overview = reply.json;
  session.readAt = performance.now();
  return true;
}

function startTraffic() {
  session.traffic?.end();
  session.traffic = new Traffic(secret);
}
