// Draws the last response.

import { byID } from "./dom.js";
import { text } from "./text.js";

let drawn = {};

export function drawResponse(reply) {
  if (drawn.reply === reply && drawn.text === text) return;
  drawn = { reply, text };

  const lost = reply?.code === 0;
  byID("no-response").hidden = Boolean(reply);
  byID("response").hidden = !reply || lost;
  byID("status").textContent = lost ? text.lost : (reply?.status ?? "");
  byID("status").dataset.state = byID("message").dataset.state = reply?.outcome ?? "";
  byID("message").textContent = reply?.json?.error?.message ?? "";
  byID("body").replaceChildren(...isolateStrings(reply?.content?.trim() ?? ""));
  byID("headers").replaceChildren(
    ...[...(reply?.headers ?? [])].map(([name, value]) => {
      const line = document.createElement(/ratelimit|retry-after/.test(name) ? "b" : "span");
      line.textContent = `${name}: ${value}\n`;
      return line;
    }),
  );
}

// isolateStrings keeps a Hebrew string from reordering the JSON around it.
function isolateStrings(json) {
  return json.split(/("(?:[^"\\]|\\.)*")/).filter(Boolean).map((part) => {
    const isolate = document.createElement("bdi");
    isolate.textContent = part;
    return isolate;
  });
}
