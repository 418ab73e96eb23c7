// The chart of the last minute: one stacked bar for each second.

import { text } from "./text.js";
import { number } from "./util.js";

const outcomes = ["admitted", "burst", "denied", "failed"];
const span = 60;
const seconds = new Map();

const thisSecond = () => Math.floor(performance.now() / 1000);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

export function record(outcome) {
  const second = thisSecond();
  if (!seconds.has(second)) seconds.set(second, Object.fromEntries(outcomes.map((name) => [name, 0])));
  seconds.get(second)[outcome]++;
}

export function clearChart() {
  seconds.clear();
}

export function drawChart() {
  const first = thisSecond() - span + 1;
  for (const second of seconds.keys()) {
    if (second < first) seconds.delete(second);
  }
  const counts = [...seconds.values()];
  const top = roundUp(Math.max(5, ...counts.map((count) => sum(Object.values(count)))));

  const bars = [];
  for (const [second, count] of seconds) {
    let y = 100;
    for (const outcome of outcomes.filter((o) => count[o] > 0)) {
      // A lone request stays visible beside a flood.
      const height = Math.max(1.5, (100 * count[outcome]) / top);
      y -= height;
      bars.push(rectangle({ class: outcome, x: (second - first) * 10 + 1, y, width: 8, height }));
    }
  }
  document.getElementById("chart").replaceChildren(...bars);
  document.getElementById("chart-scale").textContent = text.perSecond(top);
  for (const outcome of outcomes) {
    document.getElementById(`total-${outcome}`).textContent = number(sum(counts.map((count) => count[outcome])));
  }
}

// roundUp keeps one significant digit, so that the scale seldom jumps.
function roundUp(n) {
  const unit = 10 ** Math.floor(Math.log10(n));
  return Math.ceil(n / unit) * unit;
}

function rectangle(attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", "rect");
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
