// Draws what a key has left under one policy.

import { setText } from "./dom.js";
import { text } from "./text.js";
import { number } from "./util.js";

// age is the milliseconds since the budget was read. sharedWith lists other routes that spend from it.
export function drawBudget(element, budget, { age, blocked, sharedWith }) {
  const part = (name) => element.querySelector(`.${name}`);
  const counts = budget.enforced && !blocked;
  element.dataset.state = blocked ? "denied" : stateOf(budget);
  setText(part("remaining"), blocked ? "0" : counts ? number(budget.remaining) : "∞");
  setText(part("limit"), counts ? text.leftOf(budget.limit) : "");
  setText(part("window"), counts ? windowOf(budget) : "");
  setText(part("countdown"), blocked ? text.blocked : countdown(budget, age));
  setText(part("policy"), budget.policy);
  setText(part("counting"), text.counting(text.algorithms[budget.algorithm], scopeOf(budget)));
  setText(part("shared"), sharedWith.length > 0 ? text.sharedWith(sharedWith.map(leftToRight).join(", ")) : "");
  setText(part("burst-note"), budget.burst ? burstNote(budget.burst, age) : "");
  part("burst-note").classList.toggle("burst", budget.burst?.next_after_ms > 0);

  part("meter").ariaLabel = budget.policy;
  part("meter").ariaValueMax = budget.limit;
  part("meter").ariaValueNow = budget.remaining;
  part("meter").firstElementChild.style.width = `${(100 * budget.remaining) / (budget.limit || 1)}%`;
}

// leftToRight keeps a route's name in order inside a Hebrew sentence.
const leftToRight = (name) => `\u2066${name}\u2069`;

function stateOf({ enforced, allowed, remaining }) {
  if (!enforced) return "off";
  if (!allowed) return "denied";
  return remaining === 0 ? "burst" : "admitted";
}

function scopeOf({ per_workspace, per_app }) {
  if (per_workspace) return per_app ? text.perWorkspaceAndApp : text.perWorkspace;
  return per_app ? text.perKeyAndApp : text.perKey;
}

function windowOf({ algorithm, unit, period, window_seconds }) {
  const name = algorithm === "concurrent" ? algorithm : (period ?? { 1: "second", 60: "minute" }[window_seconds]);
  const length = text.windows[name] ?? text.every(duration(1000 * window_seconds));
  return unit ? `${text.units[unit] ?? unit} ${length}` : length;
}

function countdown({ algorithm, enforced, allowed, limit, remaining, reset_after_ms }, age) {
  if (!enforced) return text.suspended;
  if (limit === 0) return text.zeroLimit;
  if (algorithm === "concurrent") return text.inProgress(limit - remaining);
  if (!allowed) return text.retryIn(duration(reset_after_ms - age));
  if (algorithm === "bucket") return remaining === limit ? text.full : text.refilling;
  return remaining === limit ? text.unused : text.moreIn(duration(reset_after_ms - age));
}

function burstNote({ size, seconds, left, closes_after_ms, next_after_ms }, age) {
  if (left > 0) return text.burstOpen(left, duration(closes_after_ms - age));
  if (next_after_ms > 0) return text.burstOver(duration(next_after_ms - age));
  return text.burstReady(size, duration(1000 * seconds));
}

// duration rounds up, in the largest unit of which there are at least two.
function duration(millis) {
  const seconds = Math.max(1, Math.ceil(millis / 1000));
  const units = Object.entries({ days: 86400, hours: 3600, minutes: 60 });
  const [unit, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["seconds", 1];
  return `${Math.ceil(seconds / size)}\u00a0${text[unit]}`;
}
