// What is in an agent's device slots.

import { h } from "./dom.js";
import { count } from "./format.js";
import { toAdapter } from "./links.js";
import { bar, swatch } from "./parts.js";

const STATES = { pinned: "pinned", busy: "in use", idle: "idle", empty: "empty" };

/** A pinned adapter counts as pinned, even while it is in use. */
function occupants(agent) {
  const [pinned, inUse] = [new Set(agent.pinned), new Set(agent.inUse)];
  const all = agent.resident.map((name) => {
    // A name may be in two slots, with a canary or a new revision. Only one has the pin.
    const [isPinned, isBusy] = [pinned.delete(name), inUse.has(name)];
    return { name, isBusy, state: isPinned ? "pinned" : isBusy ? "busy" : "idle" };
  });
  return Object.keys(STATES).flatMap((state) => all.filter((one) => one.state === state));
}

function chip({ name, state, isBusy }) {
  const words = state === "pinned" && isBusy ? "pinned, in use" : STATES[state];
  const attributes = { href: toAdapter(name), class: state, title: `${name}: ${words}` };
  return h("a.slot", attributes, h("span", name), h("small", words));
}

/** Each slot by name if there are at most `mostNamed`, and else a bar. */
export function slots(agent, mostNamed) {
  const taken = occupants(agent);
  const free = Math.max(agent.slots - taken.length, 0);
  const amounts = Object.keys(STATES).map((state) => [
    state,
    state === "empty" ? free : taken.filter((one) => one.state === state).length,
  ]);
  const key = ([state, amount]) => swatch(state, `${count(amount)} ${STATES[state]}`);
  // Hundreds of empty boxes would say nothing that the count does not.
  const blanks = Array.from({ length: agent.slots > 16 ? 0 : free }, () =>
    h("span.slot.vacant", "empty"),
  );
  return h(
    "div.slots",
    agent.slots <= mostNamed
      ? h("div.chips", taken.map(chip), blanks)
      : bar(agent.slots, ...amounts),
    h("div.legend", amounts.map(key)),
  );
}
