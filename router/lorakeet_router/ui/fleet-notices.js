// What an operator should see before anything else.

import { h } from "./dom.js";
import { TIER_NAMES, plural, some } from "./format.js";
import { link, notice } from "./parts.js";

const MOST_PROBLEMS = 3;
const listed = new Intl.ListFormat("en");
const names = (agents) => some(agents.map((agent) => agent.name));

/** Why any of these tiers takes no KV. Tiers that have stopped for one cause share a notice. */
export function tierNotices(agents, tiers) {
  const ofTier = (tier) => {
    const title = TIER_NAMES[tier];
    const failing = agents.filter((agent) => agent.tiers[tier].failing);
    const spent = agents.filter(
      (agent) => agent.tiers[tier].budgetLeft === 0 && !agent.tiers[tier].stoppedBecause,
    );
    return [
      failing.length > 0 &&
        notice("bad", `${title} is failing`, `on ${names(failing)}. Its hits are recomputed.`),
      spent.length > 0 &&
        notice("warn", `${title} has spent its write budget`, `on ${names(spent)}.`),
    ];
  };
  const stopped = (cause) => {
    const has = (agent, tier) => agent.tiers[tier].stoppedBecause === cause;
    const which = tiers.filter((tier) => agents.some((agent) => has(agent, tier)));
    const where = agents.filter((agent) => tiers.some((tier) => has(agent, tier)));
    const titles = listed.format(which.map((tier) => TIER_NAMES[tier]));
    const title = `${titles} ${which.length > 1 ? "have" : "has"} stopped`;
    return notice("bad", title, `on ${names(where)}: ${cause}.`);
  };
  const causes = agents.flatMap((agent) => tiers.map((tier) => agent.tiers[tier].stoppedBecause));
  return [tiers.map(ofTier), [...new Set(causes.filter(Boolean))].map(stopped)];
}

export function agentNotices(agents) {
  const down = agents.filter((agent) => !agent.ready);
  const withoutTiers = (cause) => {
    const having = agents.filter((agent) => agent.noTiersBecause === cause);
    return notice("info", "No KV tiers below the device", `on ${names(having)}, since ${cause}.`);
  };
  const causes = new Set(agents.map((agent) => agent.noTiersBecause).filter(Boolean));
  return [
    down.length > 0 && notice("bad", `${plural(down.length, "agent")} not ready:`, names(down)),
    tierNotices(agents, Object.keys(TIER_NAMES)),
    [...causes].map(withoutTiers),
  ];
}

export function fleetNotices({ ready, notReadyBecause, adapters, overrides, problems, agents }) {
  const problem = ({ where, message }) => notice("bad", `${where}:`, message);
  const hidden = problems.slice(MOST_PROBLEMS);
  const unready = adapters.total - adapters.ready - adapters.suspended;
  const brief = (tone, amount, text, href) =>
    amount > 0 && notice(tone, text, null, link(href, tone === "info" ? "Review" : "See why"));
  return [
    !ready && notice("warn", "Not ready:", notReadyBecause),
    agentNotices(agents),
    problems.slice(0, MOST_PROBLEMS).map(problem),
    hidden.length > 0 &&
      h("details", h("summary", plural(hidden.length, "more problem")), hidden.map(problem)),
    h(
      "div.briefs",
      brief("bad", unready, `${plural(unready, "adapter")} not ready`, "#/adapters?show=unready"),
      brief(
        "warn",
        adapters.pinsUnmet,
        `${plural(adapters.pinsUnmet, "pin")} unmet`,
        "#/adapters?show=unmet",
      ),
      brief("info", overrides, `${plural(overrides, "setting")} overridden`, "#/settings"),
    ),
  ];
}
