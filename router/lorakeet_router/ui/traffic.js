// The last 15 minutes of requests, for the fleet or one agent.

import { json } from "./api.js";
import { chart, roundTop, sparkline } from "./chart.js";
import { h } from "./dom.js";
import { compact, count, percent, plural, rounded, seconds, sum } from "./format.js";
import { link, card } from "./parts.js";

const KEPT_SECONDS = 900;
// Each is [length, seconds between labels]. The shortest that holds every point is shown.
const SPANS = [[180, 60], [300, 60], [600, 120], [KEPT_SECONDS, 180]];
const quantile = (name) => ({ name, colour: name, valueOf: (tally) => tally.firstToken?.[name] });
const QUANTILES = ["p50", "p90", "p99"].map(quantile);
const HIT_RATE = { name: "Cached", colour: "hits", valueOf: (tally) => tally.hitRate };

export class Traffic {
  #points = [];
  #latest = null;
  #cursor;

  constructor(redraw) {
    const move = (time) => {
      if (time === this.#cursor.time) return;
      this.#cursor.time = time;
      redraw();
    };
    this.#cursor = { time: null, move };
  }

  async load() {
    const { now, step, missingRouters } = this.#latest ?? {};
    // A router that was missing may bring back any of the steps.
    const since = now && !missingRouters.length ? (Math.floor(now / step) - 2) * step : 0;
    const latest = await json(since ? `traffic?since=${since}` : "traffic");
    const end = Math.min(since, latest.points[0]?.time ?? since);
    const older = this.#points.filter(({ time }) => time < end);
    const isKept = ({ time }) => time >= latest.now - KEPT_SECONDS;
    this.#points = [...older, ...latest.points].filter(isKept);
    this.#latest = latest;
  }

  get missingRouters() {
    return this.#latest.missingRouters;
  }

  get #span() {
    const to = Math.floor(this.#latest.now);
    const needed = to - (this.#points[0]?.time ?? to);
    const [length, tick] = SPANS.find(([length]) => length >= needed) ?? SPANS.at(-1);
    return { from: to - length, to, tick };
  }

  #pointsOf(agent) {
    if (!agent) return this.#points;
    return this.#points.map(({ time, agents }) => ({ time, ...agents[agent] }));
  }

  #totalOf(agent) {
    return (agent ? this.#latest.total.agents[agent] : this.#latest.total) ?? {};
  }

  /** For `figures`. */
  headlines(agent) {
    const total = this.#totalOf(agent);
    const { p50, p90, p99 } = total.firstToken ?? {};
    const lastMinute = this.#pointsOf(agent).filter(({ time }) => time >= this.#latest.now - 60);
    const perMinute = sum(lastMinute, (point) => point.requests);
    const failures = [
      total.errors > 0 && plural(total.errors, "error"),
      total.refused > 0 && `${count(total.refused)} refused`,
    ].map((text) => text && [" · ", h("a.tight", { href: "#/requests?show=failed" }, text)]);
    const cached = `${compact(total.cachedTokens ?? 0)} of ${compact(total.promptTokens ?? 0)}`;
    return [
      [
        "Requests",
        count(total.requests ?? 0),
        [`${rounded(perMinute)} in the last minute`, failures],
      ],
      ["First token, p50", seconds(p50), `p90 ${seconds(p90)} · p99 ${seconds(p99)}`],
      ["Hit rate", percent(total.hitRate), `${cached} prompt tokens`],
    ];
  }

  charts(agent) {
    const points = this.#pointsOf(agent);
    const shared = { points, span: this.#span, cursor: this.#cursor };
    const top = roundTop(points.map((point) => point.firstToken?.p99 ?? 0));
    const titled = (label, aside, options) =>
      card(label, aside, chart({ label, ...shared, ...options }));
    return h(
      "div.pair",
      titled("Time to first token", link("#/requests?show=slowest", "Slowest requests"), {
        series: QUANTILES,
        top,
        format: seconds,
      }),
      titled("Hit rate", "Share of prompt tokens that were not recomputed", {
        series: [HIT_RATE],
        top: 1,
        format: percent,
      }),
    );
  }

  /** A function from an agent's name to its two small charts. All agents' have one scale. */
  trends() {
    const [, p90] = QUANTILES;
    const highest = ({ agents }) =>
      Math.max(0, ...Object.values(agents).map((tally) => p90.valueOf(tally) ?? 0));
    const top = roundTop(this.#points.map(highest));
    return (agent) => {
      const trend = (label, series, format, top) =>
        h(
          "div.gauge",
          h("div.label", label, h("b", format(series.valueOf(this.#totalOf(agent))))),
          sparkline(series, this.#pointsOf(agent), this.#span, top),
        );
      return [trend("First token, p90", p90, seconds, top), trend("Hit rate", HIT_RATE, percent, 1)];
    };
  }
}
