import { agentState } from "./agent-row.js";
import { json } from "./api.js";
import { h } from "./dom.js";
import { agentNotices } from "./fleet-notices.js";
import { UNKNOWN, bytes, count } from "./format.js";
import { button, card, empty, figures, heading, missingRouters } from "./parts.js";
import { slots } from "./slots.js";
import { tierTable } from "./tier-table.js";
import { Traffic } from "./traffic.js";

const FEW_ADAPTERS = 48;

function room({ fixedSlots, slots: total, maxPinned, adapterMemory: memory }) {
  if (!fixedSlots) return `${bytes(memory.size)}, of which pins may take ${bytes(memory.pinSize)}`;
  const used = memory ? ` · ${bytes(memory.size - memory.free)} of ${bytes(memory.size)} used` : "";
  return `${count(total)}, of which pins may take ${count(maxPinned)}${used}`;
}

export function agentPage({ name, redraw }) {
  const traffic = new Traffic(redraw);
  let agent;
  let showsAll = false;

  function toggleAll() {
    showsAll = !showsAll;
    redraw();
  }

  function adapters() {
    const total = agent.resident.length;
    const toggle = showsAll ? "Show fewer" : `Show all ${count(total)}`;
    return card(
      agent.fixedSlots ? "Slots" : "Adapter memory",
      [room(agent), total > FEW_ADAPTERS && button(toggle, toggleAll, { "aria-expanded": showsAll })],
      h("div.body", slots(agent, showsAll ? Infinity : FEW_ADAPTERS)),
    );
  }

  return {
    title: name,
    async load() {
      const [fleet] = await Promise.all([json("fleet"), traffic.load()]);
      agent = fleet.agents.find((one) => one.name === name);
    },
    view() {
      if (!agent) return [heading(name), empty("Not found", "No such agent is in the fleet now.")];
      const load = (amount, note) => (agent.ready ? [count(amount), note] : [UNKNOWN, "not known"]);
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
          ["Running", ...load(agent.running, `of at most ${count(agent.maxSeqs)}`)],
          ["Waiting", ...load(agent.waiting, "for room for an adapter, or in the batch")],
        ),
        traffic.charts(name),
        agent.ready && [adapters(), tierTable("KV tiers", [agent])],
      ];
    },
  };
}
