import { isSuspended, pinBadge, readyBadge, readyTone } from "./adapter-state.js";
import { isReader, json } from "./api.js";
import { h } from "./dom.js";
import { LEVEL_NAMES, bytes, clock, count, dateAndClock, percent, seconds } from "./format.js";
import { escapePath, withQuery } from "./links.js";
import {
  agentLink, badge, card, digest, empty, facts, heading, link, missingRouters, notice, table,
} from "./parts.js";
import { RequestList } from "./request-list.js";
import { causes, failed } from "./usage.js";

const PIN_REMEDIES = {
  Outranked:
    "Raise its priority, add an agent, or raise the pool's maxPinned (for slots) or " +
    "adapters.deviceSize (for memory).",
  NamespaceCap: "Raise the namespace's maxPins, or unpin another of its adapters.",
  TooFewAgents: "Bring back any agent that is down, add agents, or lower its replicas.",
  NoAgents: "Start the pool's agents, or see why they are down.",
  PinsDisabled: "Raise the pool's maxPinned.",
};
const MEASURES = [
  ["Requests", (tally) => count(tally.requests)],
  ["Failed", (tally) => percent(tally.requests ? failed(tally) / tally.requests : null)],
  ["First token, p50", (tally) => seconds(tally.firstToken?.p50)],
  ["First token, p90", (tally) => seconds(tally.firstToken?.p90)],
  ["Hit rate", (tally) => percent(tally.hitRate)],
  ["Tokens a reply", tokensEach],
];

function tokensEach(tally) {
  const replies = tally.requests - failed(tally);
  return count(replies ? tally.outputTokens / replies : null);
}

function troubles(adapter) {
  const [ready, serving, pinned] = ["Ready", "Serving", "Pinned"].map((type) =>
    adapter.conditions.find((condition) => condition.type === type),
  );
  const because = ({ message }, more) => [message, more && h("span.remedy", more)];
  const stillServes = serving.status === "True" && "Its last good revision still answers.";
  const title = isSuspended(adapter) ? "Its requests get a 403:" : `Not ready (${ready.reason}):`;
  return [
    !adapter.ready && notice(readyTone(adapter), title, because(ready, stillServes)),
    adapter.pin === "unmet" &&
      notice("warn", `Not pinned (${pinned.reason}):`, because(pinned, PIN_REMEDIES[pinned.reason])),
  ];
}

function conditions(adapter) {
  const status = ({ type, status }) => {
    if (status === "True") return badge("good", "Yes");
    if (type !== "Pinned") return badge(readyTone(adapter), "No");
    return badge(adapter.pin === "unmet" ? "warn" : "plain", "No");
  };
  const columns = [
    { title: "Condition", class: "lead", cell: (row) => h("b", row.type) },
    { title: "Holds", cell: status },
    { title: "Reason", cell: (row) => row.reason },
    { title: "Message", class: "wide prose", cell: (row) => row.message },
  ];
  return card("Conditions", null, table(columns, adapter.conditions));
}

function holdings({ holdings, canary }) {
  const held = holdings.filter((row) => row.level !== "absent" || row.failure);
  const state = ({ pinned, inUse, failure }) => [
    h("div.row", pinned && badge("good", "Pinned"), inUse && badge("info", "In use")),
    failure && h("span.error", failure),
  ];
  const columns = [
    { title: "Agent", class: "lead tight", cell: (row) => agentLink(row.agent) },
    canary && { title: "Side", cell: (row) => row.side },
    { title: "Files", class: "tight", cell: (row) => LEVEL_NAMES[row.level] },
    { title: "State", class: "wide prose", cell: state },
  ];
  const rows = held.length ? table(columns, held) : empty("No ready agent has its files");
  return card("Where it is held", null, h("div.limited", rows));
}

function sides({ revision, canary, traffic }) {
  const rows = [{ side: "Stable", revision, share: 100 - canary?.percent, tally: traffic.stable }];
  if (canary) rows.push({ side: "Canary", ...canary, share: canary.percent, tally: traffic.canary });
  const columns = [
    { title: "Side", class: "lead", cell: (row) => h("b", row.side) },
    { title: "Revision", cell: (row) => digest(row.revision) },
    canary && { title: "Share", class: "number", cell: (row) => `${row.share}%` },
    ...MEASURES.map(([title, of]) => ({ title, class: "number", cell: (row) => of(row.tally) })),
    rows.some((row) => failed(row.tally)) && {
      title: "Causes of failure",
      class: "prose",
      cell: (row) => causes(row.tally),
    },
  ];
  const title = canary ? "Canary against stable" : "Traffic";
  const since = traffic.since ? `Since ${clock(traffic.since)}` : "No recent requests to compare";
  return card(title, since, table(columns, rows));
}

function history(adapter) {
  const serves = adapter.conditions.some((c) => c.type === "Serving" && c.status === "True");
  const current = () => (serves ? badge("good", "Serving") : badge("plain", "Current"));
  const revision = (row) => [
    digest(row.digest),
    row.digest === adapter.revision && [" ", current()],
  ];
  const columns = [
    { title: "Revision", class: "lead tight", cell: revision },
    { title: "Version", class: "prose", cell: (row) => row.version },
    { title: "Source", class: "wide prose", cell: (row) => h("code", row.uri) },
    { title: "Since", class: "tight", cell: (row) => dateAndClock(Date.parse(row.time) / 1000) },
    { title: "Copies", class: "number", cell: (row) => row.copies },
  ];
  return adapter.history.length > 0 && card("History", null, table(columns, adapter.history));
}

export function adapterPage({ name }) {
  const requests = new RequestList({ showsModel: false });
  let adapter;
  return {
    title: name,
    async load() {
      adapter = await json(`adapters/${escapePath(name)}`);
      await requests.load({ model: name, limit: 10 });
    },
    view: () => [
      heading(
        name,
        readyBadge(adapter),
        pinBadge(adapter),
        adapter.revision &&
          !isSuspended(adapter) &&
          !isReader() &&
          h("a.end", { href: withQuery("#/playground", { model: name }) }, "Chat with it"),
      ),
      troubles(adapter),
      missingRouters(adapter.missingRouters),
      facts(
        ["Pool", adapter.pool],
        ["Priority", String(adapter.priority)],
        ["Size on a device", adapter.deviceBytes && bytes(adapter.deviceBytes)],
        ["Kind", adapter.activated && "Activated: it shares the base model's KV until invoked"],
        ["Aliases", adapter.aliases.join(", ")],
        ["Shared with", adapter.sharedWith.join(", ")],
        ["Revision", adapter.revision && h("code", adapter.revision)],
      ),
      h("div.pair", conditions(adapter), holdings(adapter)),
      adapter.revision && sides(adapter),
      history(adapter),
      card(
        "Recent requests",
        [requests.heldNote(), link(withQuery("#/requests", { model: name }), "See more")],
        requests.view(empty("No recent requests")),
      ),
    ],
  };
}
