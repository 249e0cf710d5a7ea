// One agent at a glance.

import { h } from "./dom.js";
import { TIER_NAMES, bytes, count } from "./format.js";
import { agentLink, badge, bar } from "./parts.js";
import { briefSlots } from "./slots.js";
import { hasBrokenTier } from "./tier-table.js";

export function agentState({ ready, leaving }) {
  if (!ready) return badge("bad", "Not ready");
  return leaving ? badge("warn", "Leaving") : badge("good", "Ready");
}

export function isTroubled(agent) {
  return !agent.ready || agent.leaving || hasBrokenTier(agent);
}

function tierGauge(title, { bytes: used, size, failing, stoppedBecause }) {
  const fault = failing ? "failing" : stoppedBecause && "stopped";
  const state = fault ? h("b.error", fault) : size ? h("b", bytes(used)) : "off";
  return h(
    "div.gauge",
    h("div.label", title),
    bar(size, [fault ? "bad" : "tier", used]),
    h("div.note", state, !fault && size > 0 && [" ", h("span", `of ${bytes(size)}`)]),
  );
}

export function agentRow(agent, { showsPool, mostNamed, trends }) {
  const load = `${count(agent.running)} running · ${count(agent.waiting)} waiting`;
  const gauge = ([tier, title]) => tierGauge(title, agent.tiers[tier]);
  return h(
    "li.agent",
    { key: agent.name },
    h(
      "div",
      h("div.row", h("h3", agentLink(agent.name)), agentState(agent)),
      h("div.note", showsPool && `${agent.pool} · `, agent.ready ? load : "Starting, or lost"),
    ),
    agent.ready && [
      briefSlots(agent, mostNamed),
      h("div.gauges", Object.entries(TIER_NAMES).map(gauge)),
      h("div.gauges", trends(agent.name)),
    ],
  );
}
