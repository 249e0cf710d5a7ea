import { agentRow, isTroubled } from "./agent-row.js";
import { json } from "./api.js";
import { h } from "./dom.js";
import { fleetNotices } from "./fleet-notices.js";
import { count, plural, sum } from "./format.js";
import { button, card, empty, figures, heading, link, missingRouters } from "./parts.js";
import { tierTable } from "./tier-table.js";
import { Traffic } from "./traffic.js";

const FEW_AGENTS = 6;
const FEW_SLOTS = 8;
const byName = new Intl.Collator("en", { numeric: true }).compare;

export function fleetPage({ redraw }) {
  const traffic = new Traffic(redraw);
  let fleet;
  let showsAll = false;

  function toggleAll() {
    showsAll = !showsAll;
    redraw();
  }

  function agentList(showsPool) {
    const agents = fleet.agents.toSorted(
      (a, b) => isTroubled(b) - isTroubled(a) || byName(a.name, b.name),
    );
    if (!agents.length) return card("Agents", null, empty("No agents", "No pool has one now."));
    const areMany = agents.length > FEW_AGENTS;
    const options = { showsPool, mostNamed: areMany ? 0 : FEW_SLOTS, trends: traffic.trends() };
    const shown = showsAll ? agents : agents.slice(0, FEW_AGENTS);
    const toggle = showsAll ? "Show fewer" : `Show all ${count(agents.length)}`;
    return card(
      "Agents",
      areMany && button(toggle, toggleAll, { "aria-expanded": showsAll }),
      h("ul.agents", shown.map((agent) => agentRow(agent, options))),
    );
  }

  function headlines() {
    const { agents, adapters } = fleet;
    const outOf = (part, whole) => [count(part), h("small", ` of ${count(whole)}`)];
    const total = (name) => count(sum(agents, (agent) => agent[name]));
    const loaded = new Set(agents.flatMap((agent) => agent.resident)).size;
    const also = (amount, text, filter) =>
      amount > 0 && [" · ", link(`#/adapters?show=${filter}`, `${count(amount)} ${text}`)];
    return figures(
      ...traffic.headlines(),
      [
        "Agents ready",
        outOf(sum(agents, (agent) => agent.ready), agents.length),
        `${total("running")} running · ${total("waiting")} waiting`,
      ],
      [
        "Adapters ready",
        outOf(adapters.ready, adapters.total),
        [
          `${count(loaded)} in a slot`,
          also(adapters.canaries, "with a canary", "canary"),
          also(adapters.suspended, "suspended", "suspended"),
        ],
      ],
    );
  }

  return {
    title: "Fleet",
    async load() {
      [fleet] = await Promise.all([json("fleet"), traffic.load()]);
    },
    view() {
      const pools = [...Map.groupBy(fleet.agents, (agent) => agent.pool)];
      const hasSeveral = pools.length > 1;
      const serves = hasSeveral ? plural(pools.length, "pool") : fleet.baseModels[0];
      const tiers = ([pool, agents]) =>
        tierTable(hasSeveral ? `KV tiers of ${pool}` : "KV tiers", agents);
      return [
        heading("Fleet", h("span.muted", serves), h("span.muted.end", "Last 15 minutes")),
        fleetNotices(fleet),
        missingRouters(traffic.missingRouters),
        headlines(),
        traffic.charts(),
        agentList(hasSeveral),
        pools.map(tiers),
      ];
    },
  };
}
