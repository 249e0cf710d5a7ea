// Figures over time. Lines are drawn in a box of 100 by 100 that stretches, and the labels are
// placed around it, so that they keep their size at any width.
//
// A series is {name, colour, valueOf(point)}, and a span is {from, to, tick}, in seconds.

import { h } from "./dom.js";
import { clock } from "./format.js";
import { swatch } from "./parts.js";

const LONGEST_JOINED_GAP = 30;
const GRID_LINES = 4;

const across = (time, { from, to }) => ((time - from) / (to - from)) * 100;
const hasValue = (series) => (point) => series.valueOf(point) != null;

/** The top of an axis whose grid lines fall on round numbers. */
export function roundTop(values) {
  const step = Math.max(...values, 0.001) / GRID_LINES;
  const magnitude = 10 ** Math.floor(Math.log10(step));
  return [1, 1.5, 2, 2.5, 5, 10].find((n) => n * magnitude >= step) * magnitude * GRID_LINES;
}

function line(series, points, span, top) {
  const known = points.filter(hasValue(series));
  const places = known.map((point) => {
    const y = 100 - (series.valueOf(point) / top) * 100;
    return `${across(point.time, span).toFixed(2)} ${y.toFixed(2)}`;
  });
  const joins = (at) => known[at]?.time - known[at - 1]?.time <= LONGEST_JOINED_GAP;
  const path = places.map((place, at) => (joins(at) ? "L" : "M") + place);
  const dots = places.filter((_, at) => !joins(at + 1)).map((place) => `M${place}h0`);
  return h(
    "g",
    { class: `line-${series.colour}` },
    h("path", { d: path.join("") }),
    h("path.dots", { d: dots.join("") }),
  );
}

function canvas(...content) {
  const box = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true };
  return h("svg", box, content);
}

export function sparkline(series, points, span, top) {
  return h("div.sparkline", canvas(line(series, points, span, top)));
}

/** The legend has the values at `cursor.time`, which the pointer and the arrow keys move. */
export function chart({ label, series, points: all, span, top, format, cursor }) {
  const points = all.filter(hasValue(series[0]));
  const pointed = points.find((point) => point.time === cursor.time);
  const read = pointed ?? points.at(-1);
  const levels = Array.from({ length: GRID_LINES + 1 }, (_, at) => at / GRID_LINES);
  const ticks = [];
  for (let time = span.to - (span.to % span.tick); time >= span.from; time -= span.tick) {
    ticks.push(time);
  }

  function onpointermove(event) {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    const time = span.from + ((event.clientX - left) / width) * (span.to - span.from);
    const distance = (point) => Math.abs(point.time - time);
    cursor.move(points.toSorted((a, b) => distance(a) - distance(b))[0]?.time);
  }

  function onkeydown(event) {
    const at = points.indexOf(read);
    const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: points.length - 1 };
    if (!(event.key in next)) return;
    event.preventDefault();
    cursor.move((points[next[event.key]] ?? read)?.time);
  }

  const reading = (one) => `${one.name} ${format(one.valueOf(read))}`;
  const plot = {
    tabindex: 0,
    role: "slider",
    "aria-label": label,
    "aria-valuemin": 0,
    "aria-valuemax": points.length,
    "aria-valuenow": points.indexOf(read) + 1,
    "aria-valuetext": read ? `${clock(read.time)}: ${series.map(reading).join(", ")}` : "None",
    onkeydown,
    onpointermove,
    onpointerleave: () => cursor.move(null),
    onblur: () => cursor.move(null),
  };
  const levelLabel = (level) =>
    h("span.y", { style: { bottom: `${level * 100}%` } }, format(level * top));
  const tickLabel = (time) =>
    h("span.x", { style: { left: `${across(time, span)}%` } }, clock(time).slice(0, 5));
  const key = (one) => swatch(one.colour, [one.name, " ", h("b", format(one.valueOf(read)))]);
  return h(
    "div.chart",
    h("div.legend", read && [series.map(key), h("span.muted", `at ${clock(read.time)}`)]),
    h(
      "div.plot",
      plot,
      canvas(
        h("path.grid", { d: levels.map((level) => `M0 ${level * 100}H100`).join("") }),
        series.toReversed().map((one) => line(one, points, span, top)),
        pointed && h("path.cursor", { d: `M${across(pointed.time, span)} 0V100` }),
      ),
      read ? levels.map(levelLabel) : h("p.nothing", "No requests in the last 15 minutes"),
      ticks.map(tickLabel),
    ),
  );
}
