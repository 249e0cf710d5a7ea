import { Refusal, json } from "./api.js";
import { TERM_NAMES, candidateLegend, candidateTable, predictedTerm } from "./candidates.js";
import { h } from "./dom.js";
import { LEVEL_NAMES, TIER_NAMES, count, dateAndClock, seconds, sentence } from "./format.js";
import {
  bar, button, card, digest, facts, figures, heading, modelLink, notice, swatch, table,
} from "./parts.js";
import { agents, cachedShare, outcomeBadge } from "./request-list.js";

const FEW_CANDIDATES = 6;
const STEPS = {
  router: ["Router", "Reading and tokenising"],
  retries: ["Retries", "Attempts that failed"],
  network: ["Network", "And all else between router and agent"],
  wait: ["Wait", "On the agent, until it could begin"],
  queue: [TERM_NAMES.queue, "For a place in the batch, and its turn in the engine"],
  slotWait: [TERM_NAMES.slotWait, "For a device slot to come free"],
  adapterLoad: [TERM_NAMES.adapterLoad, "Bringing the adapter to its slot"],
  restore: [TERM_NAMES.restore, "Reading KV back from a lower tier"],
  prefill: [TERM_NAMES.prefill, "Computing what was not cached"],
};

function headlines(request) {
  const { actual, predictedSeconds: predicted } = request;
  const hits = Object.entries(actual?.hitsByTier ?? {}).filter(([, tokens]) => tokens > 0);
  const from = hits.map(([tier, tokens]) => `${TIER_NAMES[tier] ?? tier} ${count(tokens)}`);
  const expected = request.predicted && `predicted ${count(request.predicted.hitTokens)}`;
  const level = LEVEL_NAMES[actual?.adapterLevel];
  return figures(
    ["First token", seconds(request.firstTokenSeconds), expected && `predicted ${seconds(predicted)}`],
    ["In all", seconds(request.seconds), `${count(request.outputTokens)} output tokens`],
    [
      "Cached",
      [cachedShare(request), h("small", ` of ${count(request.promptTokens)} tokens`)],
      [...from, expected].filter(Boolean).join(" · "),
    ],
    ["Agent", agents(request), request.revision && level && `the adapter was ${level}`],
  );
}

function breakdown({ predicted, actual }) {
  // A tenant is told of no prediction, and of fewer terms.
  const isShown = (step) => (step === "retries" ? actual.retries > 0 : step in actual);
  const steps = Object.keys(STEPS).filter(isShown);
  const longest = Math.max(...steps.flatMap((step) => [actual[step] ?? 0, predicted?.[step] ?? 0]));
  const [worst] = steps.toSorted((a, b) => actual[b] - actual[a]);
  const isPredicted = (step) => predicted?.[step] != null;
  const name = (step) => {
    if (step === "firstToken") return h("b", "First token");
    return [swatch(step, h("b", STEPS[step][0])), h("span.note.beside", STEPS[step][1])];
  };
  const bars = (step) =>
    step !== "firstToken" &&
    h(
      "div.against",
      bar(longest, [step, actual[step]]),
      predicted && bar(longest, ["idle", predicted[step]]),
    );
  const difference = (step) => {
    if (!isPredicted(step) || actual[step] == null) return null;
    const over = actual[step] - predicted[step];
    return Math.abs(over) >= 0.00005 && (over > 0 ? "+" : "") + seconds(over);
  };
  const columns = [
    { title: "Term", class: "lead tight", cell: name },
    { title: predicted ? "Actual, over predicted" : "Share", class: "wide", cell: bars },
    { title: "Actual", class: "number", cell: (step) => h("b", seconds(actual[step])) },
    predicted && {
      title: "Predicted",
      class: "number",
      cell: (step) => isPredicted(step) && predictedTerm(step, predicted),
    },
    predicted && { title: "Difference", class: "number", cell: difference },
  ];
  const rowAttributes = (step) => ({ class: step === worst && "chosen" });
  return card(
    predicted ? "Predicted against actual" : "Time to the first token",
    actual.prefill == null && "This agent's release does not report its terms",
    table(columns, [...steps, "firstToken"], rowAttributes),
  );
}

export function requestPage({ name: id, redraw }) {
  let request;
  let isForgotten = false;
  let showsAll = false;

  function toggleAll() {
    showsAll = !showsAll;
    redraw();
  }

  function attempt({ agent, policy, sentAfter, failure, candidates }, at, all) {
    const shown = candidates.filter((row, rank) => showsAll || rank < FEW_CANDIDATES || row.chosen);
    const toggle = showsAll ? "Show fewer" : `Show all ${count(candidates.length)}`;
    return card(
      all.length > 1 ? `Attempt ${at + 1} of ${all.length}` : "Candidates",
      [
        `Sent to ${agent} after ${seconds(sentAfter)}, by the policy ${policy}`,
        candidates.length > FEW_CANDIDATES &&
          button(toggle, toggleAll, { "aria-expanded": showsAll }),
      ],
      failure && h("div.body", notice("bad", `It failed on ${agent}:`, failure)),
      candidates.length > 0 && candidateTable(shown),
      at === all.length - 1 && candidateLegend(),
    );
  }

  return {
    title: "Request",
    async load() {
      try {
        request = await json(`requests/${encodeURIComponent(request?.id ?? id)}`);
      } catch (failure) {
        isForgotten = failure instanceof Refusal && failure.status === 404;
        throw failure;
      }
    },
    isFinal: () => isForgotten || (request && request.outcome !== "running"),
    view: () => [
      heading("Request", h("code", request.id), outcomeBadge(request.outcome)),
      h(
        "section.card.verdict",
        { "aria-label": "Verdict" },
        h("p", request.verdict),
        request.choice && h("p.muted", request.choice),
        request.error &&
          !request.verdict.includes(request.error) &&
          h("p.error", sentence(request.error)),
      ),
      facts(
        ["Client id", request.clientRequestId && h("code", request.clientRequestId)],
        ["Model", request.model && modelLink(request.model)],
        ["Revision", request.revision && digest(request.revision)],
        ["Side", request.side],
        ["Tenant", request.tenant],
        ["Pool", request.pool],
        ["Device time", request.deviceSeconds > 0 && seconds(request.deviceSeconds)],
        ["Arrived", dateAndClock(request.time)],
        ["Router", request.router],
        ["Trace", request.traceId && h("code", request.traceId)],
      ),
      request.agent && headlines(request),
      request.actual && breakdown(request),
      request.attempts?.map(attempt),
    ],
  };
}
