import { agentState } from "./agent-row.js";
import { json } from "./api.js";
import { h } from "./dom.js";
import { agentNotices } from "./fleet-notices.js";
import { count } from "./format.js";
import { card, empty, figures, heading, missingRouters } from "./parts.js";
import { slots } from "./slots.js";
import { tierTable } from "./tier-table.js";
import { Traffic } from "./traffic.js";

export function agentPage({ name, redraw }) {
  const traffic = new Traffic(redraw);
  let agent;
  return {
    title: name,
    async load() {
      const [fleet] = await Promise.all([json("fleet"), traffic.load()]);
      agent = fleet.agents.find((one) => one.name === name);
    },
    view() {
      if (!agent) return [heading(name), empty("Not found", "No such agent is in the fleet now.")];
      return [
        heading(
          name,
          agentState(agent),
          h("span.muted", `Agent of the pool ${agent.pool}`),
          h("span.muted.end", "Last 15 minutes"),
        ),
        agentNotices([agent]),
        missingRouters(traffic.missingRouters),
        figures(
          ...traffic.headlines(name),
          ["Running", count(agent.running), `of at most ${count(agent.maxSeqs)}`],
          ["Waiting", count(agent.waiting), "for a slot, or a place in the batch"],
        ),
        traffic.charts(name),
        agent.ready && [
          card(
            "Slots",
            `${count(agent.slots)}, of which pins may take ${count(agent.maxPinned)}`,
            h("div.body", slots(agent, Infinity)),
          ),
          tierTable("KV tiers", [agent]),
        ],
      ];
    },
  };
}
