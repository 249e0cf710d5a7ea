// What the router expected of each agent, when it chose one.

import { h } from "./dom.js";
import { LEVEL_NAMES, count, plural, seconds } from "./format.js";
import { agentLink, badge, bar, swatch, table } from "./parts.js";

export const TERM_NAMES = {
  queue: "Queue",
  slotWait: "Slot wait",
  adapterLoad: "Adapter load",
  restore: "Restore",
  prefill: "Prefill",
  addedWork: "Added work",
};
// They run side by side, so only the longest delays the first token.
const WAITS = [["queue"], ["slotWait", "adapterLoad"], ["restore"]];

const lengthOf = (wait, candidate) => wait.reduce((all, term) => all + candidate[term], 0);

function isOverlapped(term, candidate) {
  const [longest] = WAITS.toSorted((a, b) => lengthOf(b, candidate) - lengthOf(a, candidate));
  return WAITS.flat().includes(term) && !longest.includes(term) && candidate[term] > 0;
}

/** In brackets if a longer wait hides it. */
export function predictedTerm(term, candidate) {
  const text = seconds(candidate[term]);
  if (isOverlapped(term, candidate)) return h("span.muted", `(${text})`);
  return candidate[term] ? text : h("span.muted", text);
}

function timeline(candidate, dearest) {
  const piece = (term) => [term, candidate[term]];
  const waited = Math.max(...WAITS.map((wait) => lengthOf(wait, candidate)));
  const waits = WAITS.filter((wait) => lengthOf(wait, candidate) > 0);
  return h(
    "div.timeline",
    h("div.lanes", waits.map((wait) => bar(dearest, ...wait.map(piece)))),
    bar(dearest, ["nothing", waited], piece("prefill"), piece("addedWork")),
  );
}

export function candidateTable(candidates) {
  const dearest = Math.max(...candidates.map((candidate) => candidate.cost));
  const agent = (row) => [
    h("div.row", agentLink(row.agent), row.chosen && badge("good", "Chosen")),
    h(
      "div.note",
      `${count(row.hitTokens)} cached · ${plural(row.requests, "request")} there`,
      row.adapterLevel && ` · adapter ${LEVEL_NAMES[row.adapterLevel]}`,
    ),
  ];
  const term = (name) => ({
    title: TERM_NAMES[name],
    class: "number",
    cell: (row) => predictedTerm(name, row),
  });
  const columns = [
    { title: "Agent", class: "lead tight", cell: agent },
    { title: "Predicted cost", class: "wide", cell: (row) => timeline(row, dearest) },
    ...[...WAITS.flat(), "prefill"].map(term),
    { title: "First token", class: "number", cell: (row) => h("b", seconds(row.firstToken)) },
    term("addedWork"),
    { title: "Cost", class: "number", cell: (row) => h("b", seconds(row.cost)) },
  ];
  return table(columns, candidates, (row) => ({ key: row.agent, class: row.chosen && "chosen" }));
}

export function candidateLegend() {
  return h(
    "footer",
    h("div.legend", Object.entries(TERM_NAMES).map(([term, name]) => swatch(term, name))),
    h(
      "p",
      "The queue, the slot wait with the load, and the restore overlap: only the longest counts, ",
      "and the others are in brackets. Added work is what the choice costs later requests.",
    ),
  );
}
