// The requests that the reader sends: single ones and floods.

import { callRoute } from "./api.js";
import { clearChart, record } from "./chart.js";
import { sleep } from "./util.js";

// Browsers open six connections to a host, and one is left for reading budgets.
const connections = 5;

const waiting = [];
let inFlight = 0;

// Traffic is all that the page sends with one secret.
export class Traffic {
  lastReply;
  #secret;
  #floods = new Map(); // by the route's position
  #ended = false;

  constructor(secret) {
    this.#secret = secret;
  }

  // end drops the replies that are still to come.
  end() {
    this.#ended = true;
    this.stopFloods();
    clearChart();
  }

  async send(route, stillWanted = () => true) {
    while (inFlight >= connections) await new Promise((resolve) => waiting.push(resolve));
    inFlight++;
    const reply = !this.#ended && stillWanted() && (await callRoute(route, this.#secret));
    inFlight--;
    waiting.shift()?.();
    if (!reply || this.#ended) return;
    this.lastReply = reply;
    record(reply.outcome);
  }

  get flooding() {
    return this.#floods.size > 0;
  }

  floods(position) {
    return this.#floods.has(position);
  }

  stopFloods() {
    this.#floods.clear();
  }

  async toggleFlood(position, route) {
    if (this.#floods.delete(position)) return;
    const flood = { start: performance.now(), sent: 0 };
    this.#floods.set(position, flood);
    const running = () => this.#floods.get(position) === flood;
    const caller = async () => {
      while (running() && flood.sent < route.flood) {
        const early = flood.start + (route.flood_ms * flood.sent++) / route.flood - performance.now();
        if (early > 0) await sleep(early);
        await this.send(route, running);
      }
    };
    await Promise.all(Array.from({ length: connections }, caller));
    if (running()) this.#floods.delete(position);
  }
}
