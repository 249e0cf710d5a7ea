// Each adapter's requests of the last hour, and its last use.

import { json } from "./api.js";
import { h } from "./dom.js";
import { UNKNOWN, clock, count, dateAndClock, percent, seconds } from "./format.js";
import { withQuery } from "./links.js";
import { link } from "./parts.js";

// The figures of thousands of adapters cost every router some work, so they are fetched less often.
const WAIT_MS_PER_ADAPTER = 3;
const UNUSED = {
  lastUsed: 0, requests: 0, errors: 0, refused: 0, causes: {}, promptTokens: 0, outputTokens: 0,
  deviceSeconds: 0,
};
const CAUSE_NAMES = new Map([["template_refusal", "refused by the template"]]);

export const failed = (tally) => tally.errors + tally.refused;

/** The commonest comes first. */
export function causes(tally) {
  const cause = ([code, times]) => h("div", `${count(times)} ${CAUSE_NAMES.get(code) ?? code}`);
  return Object.entries(tally.causes).toSorted((a, b) => b[1] - a[1]).map(cause);
}

/** Each is [its label, a figure]. The adapter with the highest comes first. */
export const ORDERS = new Map([
  ["requests", ["Busiest", (tally) => tally.requests]],
  ["failed", ["Most failed", failed]],
  ["slowest", ["Slowest", (tally) => tally.firstToken?.p90 ?? 0]],
  ["tokens", ["Most tokens", (tally) => tally.promptTokens + tally.outputTokens]],
  ["device", ["Most device time", (tally) => tally.deviceSeconds]],
  ["unused", ["Longest unused", (tally) => -tally.lastUsed]],
]);

function failures(tally) {
  if (!failed(tally)) return "0";
  const address = withQuery("#/requests", { show: "failed", model: tally.name });
  const text = `${count(failed(tally))} (${percent(failed(tally) / tally.requests)})`;
  return [link(address, text), h("div.note", causes(tally))];
}

export class Usage {
  #latest = null;
  #byName = new Map();
  #freshUntil = 0;

  get isLoaded() {
    return this.#latest !== null;
  }

  get missingRouters() {
    return this.#latest?.missingRouters;
  }

  /** Returns whether it fetched anything. */
  async load() {
    if (performance.now() < this.#freshUntil) return false;
    this.#latest = await json("usage");
    this.#byName = new Map(this.#latest.adapters.map((tally) => [tally.name, tally]));
    this.#freshUntil = performance.now() + WAIT_MS_PER_ADAPTER * this.#byName.size;
    return true;
  }

  sorted(adapters, order) {
    const [, figure] = ORDERS.get(order);
    return adapters.toSorted((a, b) => figure(this.#of(b)) - figure(this.#of(a)));
  }

  columns() {
    const number = (title, cell) => ({ title, class: "number", cell: (row) => cell(this.#of(row)) });
    const time = (title, of) => number(title, (tally) => (of(tally) ? seconds(of(tally)) : UNKNOWN));
    return [
      number("Requests", (tally) => count(tally.requests)),
      number("Failed", failures),
      time("First token, p50", (tally) => tally.firstToken?.p50),
      time("p90", (tally) => tally.firstToken?.p90),
      number("Prompt tokens", (tally) => count(tally.promptTokens)),
      number("Output tokens", (tally) => count(tally.outputTokens)),
      time("Device time", (tally) => tally.deviceSeconds),
      number("Last used", (tally) => this.#lastUse(tally)),
    ];
  }

  /** What the figures cover, and what they cannot. */
  note() {
    const { now, since, completeSince } = this.#latest;
    return h(
      "p.note",
      `Requests from ${clock(since)} to ${clock(now)}. Routers forget when they restart, so `,
      `“not seen” only means unused since ${dateAndClock(completeSince)}.`,
    );
  }

  #of({ name }) {
    return this.#byName.get(name) ?? UNUSED;
  }

  #lastUse({ lastUsed }) {
    if (!lastUsed) return h("span.muted", "Not seen");
    const ago = this.#latest.now - lastUsed;
    const text = ago < 60 ? "Just now" : `${inWholeUnits(ago)} ago`;
    return h("span", { title: dateAndClock(lastUsed) }, text);
  }
}

function inWholeUnits(length) {
  if (length < 7200) return `${Math.floor(length / 60)} min`;
  return length < 172_800 ? `${Math.floor(length / 3600)} h` : `${Math.floor(length / 86_400)} days`;
}
