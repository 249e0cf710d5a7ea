// What each KV tier has earned, summed over some agents.

import { h } from "./dom.js";
import {
  TIER_NAMES, UNKNOWN, bytes, compact, percent, plural, rounded, seconds, sum,
} from "./format.js";
import { badge, bar, card, empty, table } from "./parts.js";

const GIB = 1024 ** 3;
const SUMMED = ["bytes", "size", "hitTokens", "writtenBytes", "readBytes", "savedSeconds"];
const DROP_REASONS = {
  full: "evicted",
  short: "too short",
  budget: "over budget",
  queue: "disk too slow",
  memory: "low memory",
  other_model: "other model",
};

function merged(counts) {
  const totals = new Map();
  for (const [name, n] of counts.flatMap(Object.entries)) {
    totals.set(name, (totals.get(name) ?? 0) + n);
  }
  return [...totals].filter(([, n]) => n > 0).sort((a, b) => b[1] - a[1]);
}

export function hasBrokenTier({ tiers }) {
  return Object.values(tiers).some((tier) => tier.failing || tier.stoppedBecause);
}

export function tierTotal(agents, tier) {
  const each = agents.map((agent) => agent.tiers[tier]);
  const budgets = each.filter((one) => one.budgetLeft != null);
  return {
    ...Object.fromEntries(SUMMED.map((name) => [name, sum(each, (one) => one[name])])),
    tier,
    isDisk: tier === "fast" || tier === "cold",
    failing: each.some((one) => one.failing),
    isStopped: each.some((one) => one.stoppedBecause),
    budgetLeft: budgets.length ? sum(budgets, (one) => one.budgetLeft) : null,
    drops: merged(each.map((one) => one.drops)),
    faults: merged(each.map((one) => one.faults)),
  };
}

function verdict(total) {
  const { tier, failing, isStopped, size, hitTokens, readBytes, writtenBytes, savedSeconds } = total;
  if (failing) return badge("bad", "Failing");
  if (isStopped) return badge("bad", "Stopped");
  if (!size) return badge("plain", "Off");
  if (savedSeconds < 0) return badge("warn", "Costs time");
  if (!hitTokens) return badge("plain", writtenBytes ? "No hits yet" : "Not used yet");
  if (!savedSeconds) return badge("warn", "Saves no time");
  if (tier === "device" || tier === "ram") return badge("good", "Saves time");
  if (readBytes >= writtenBytes) return badge("good", "Earns its writes");
  return badge("warn", "Writes more than it reads");
}

function saved({ savedSeconds, writtenBytes, isDisk }) {
  const perWrite = isDisk && writtenBytes > 0 && savedSeconds > 0;
  return [
    h("b", seconds(savedSeconds)),
    perWrite && h("div.note", `${seconds(savedSeconds / (writtenBytes / GIB))} per GiB written`),
  ];
}

function readAgainstWritten({ tier, readBytes, writtenBytes }) {
  if (tier === "device") return UNKNOWN;
  const most = Math.max(readBytes, writtenBytes);
  const flow = (label, colour, amount) => [
    h("span.muted", label),
    bar(most, [colour, amount]),
    h("span.number", bytes(amount)),
  ];
  return h("div.flows", flow("read", "hits", readBytes), flow("written", "idle", writtenBytes));
}

function readBack({ tier, readBytes, writtenBytes }) {
  if (tier === "device" || !writtenBytes) return UNKNOWN;
  const ratio = readBytes / writtenBytes;
  return h("b", ratio >= 1 ? `${rounded(ratio)}×` : percent(ratio));
}

function lost({ drops, faults }) {
  const dropped = drops.map(([reason, n]) => `${compact(n)} ${DROP_REASONS[reason] ?? reason}`);
  const faulted = faults.map(([kind, n]) => `${compact(n)} ${kind}`);
  return [
    dropped.join(", ") || h("span.muted", "none"),
    faults.length > 0 && h("div.error", `Faults: ${faulted.join(", ")}`),
  ];
}

function budget({ isDisk, budgetLeft }) {
  if (!isDisk) return UNKNOWN;
  return budgetLeft == null ? h("span.muted", "no limit") : bytes(budgetLeft);
}

const ifUsed = (cell) => (row) => (row.size || row.hitTokens || row.failing ? cell(row) : null);
const COLUMNS = [
  { title: "Tier", class: "lead tight", cell: (row) => h("b", TIER_NAMES[row.tier]) },
  { title: "Worth it?", cell: verdict },
  {
    title: "Holds",
    class: "number",
    cell: ifUsed((row) => [bytes(row.bytes), h("span.muted", ` of ${bytes(row.size)}`)]),
  },
  { title: "Hit tokens", class: "number", cell: ifUsed((row) => compact(row.hitTokens)) },
  { title: "Time saved", class: "number", cell: ifUsed(saved) },
  { title: "Read and written", class: "wide", cell: ifUsed(readAgainstWritten) },
  { title: "Read back", class: "number", cell: ifUsed(readBack) },
  { title: "Budget left", class: "number", cell: ifUsed(budget) },
  { title: "Blocks dropped", cell: ifUsed(lost) },
];

export function tierTable(title, agents) {
  // An agent that is down has no figures, which is not to say that its tiers are off.
  const ready = agents.filter((agent) => agent.ready);
  if (!ready.length) return card(title, null, empty("Not known", "No agent is ready to say."));
  const rows = Object.keys(TIER_NAMES).map((tier) => tierTotal(ready, tier));
  const whose = ready.length < agents.length ? `, on ${plural(ready.length, "ready agent")}` : "";
  const aside = "Prefill avoided, less the time to restore. Counted since each agent started";
  return card(title, aside + whose, table(COLUMNS, rows));
}
