// A live table of requests.

import { isTenant, json } from "./api.js";
import { h, isSelected } from "./dom.js";
import { clock, count, percent, seconds } from "./format.js";
import { toRequest, withQuery } from "./links.js";
import { agentLink, badge, bar, link, modelLink, table } from "./parts.js";

const OUTCOMES = new Map([
  ["ok", ["good", "OK"]],
  ["running", ["info", "Running"]],
  ["aborted", ["plain", "Aborted"]],
]);

export const outcomeBadge = (outcome) => badge(...(OUTCOMES.get(outcome) ?? ["bad", outcome]));

export const cachedShare = ({ cachedTokens, promptTokens }) =>
  percent(promptTokens ? cachedTokens / promptTokens : null);

/** The agent that gave the first token, and the one that took over if that one was lost. */
export function agents({ agent, lastAgent }) {
  return [agentLink(agent), lastAgent && lastAgent !== agent && [" → ", agentLink(lastAgent)]];
}

function isBeingRead() {
  const rows = document.querySelector(".requests tbody");
  return Boolean(rows && (rows.matches(":hover, :focus-within") || isSelected(rows)));
}

export class RequestList {
  #showsModel;
  #path = null;
  #rows = [];
  #isHeld = false;
  missingRouters = [];
  hasMore = false;

  constructor({ showsModel = true } = {}) {
    this.#showsModel = showsModel;
  }

  async load(query) {
    const path = withQuery("requests", query);
    const { requests, hasMore, missingRouters } = await json(path);
    // On a busy router, every row would be gone before it could be clicked.
    const latest = new Map(requests.map((row) => [row.id, row]));
    const hasMoved = requests.some((row, at) => row.id !== this.#rows[at]?.id);
    this.#isHeld = hasMoved && path === this.#path && isBeingRead();
    this.#rows = this.#isHeld ? this.#rows.map((row) => latest.get(row.id) ?? row) : requests;
    this.#path = path;
    this.missingRouters = missingRouters;
    this.hasMore = hasMore;
  }

  heldNote() {
    return this.#isHeld && h("span.muted", "New rows wait while you are in the list");
  }

  view(ifEmpty) {
    const rows = this.#rows;
    if (!rows.length) return ifEmpty;
    const slowest = Math.max(...rows.map((row) => row.firstTokenSeconds ?? 0));
    const firstToken = ({ firstTokenSeconds: taken }) =>
      h("div.measured", h("b.number", seconds(taken)), bar(slowest, ["p90", taken]));
    const model = (row) => [
      this.#showsModel ? modelLink(row.model) : row.side !== "canary" && "stable",
      row.side === "canary" && [" ", badge("plain", "canary")],
    ];
    const id = ({ id, clientRequestId: theirs }) => [
      link(toRequest(id), h("code.id", { title: id }, id)),
      theirs && h("code.id.muted", { title: `The client's id: ${theirs}` }, theirs),
    ];
    const predicted = (row) => seconds(row.predictedSeconds);
    const columns = [
      { title: "Request", class: "lead tight", cell: id },
      { title: "Time", cell: (row) => clock(row.time) },
      { title: this.#showsModel ? "Model" : "Side", class: "name", cell: model },
      { title: "Agent", class: "tight", cell: agents },
      { title: "Outcome", cell: (row) => outcomeBadge(row.outcome) },
      { title: "First token", cell: firstToken },
      !isTenant() && { title: "Predicted", class: "number", cell: predicted },
      { title: "Prompt", class: "number", cell: (row) => count(row.promptTokens) },
      { title: "Cached", class: "number", cell: cachedShare },
      { title: "Output", class: "number", cell: (row) => count(row.outputTokens) },
      { title: "In all", class: "number", cell: (row) => seconds(row.seconds) },
    ];
    return h("div.requests", table(columns, rows, (row) => ({ key: row.id })));
  }
}
