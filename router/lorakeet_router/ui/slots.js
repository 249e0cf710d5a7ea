// The adapters on an agent's device: in fixed slots, or each in as much memory as it needs.

import { h } from "./dom.js";
import { bytes, count } from "./format.js";
import { toAdapter } from "./links.js";
import { bar, swatch } from "./parts.js";

const STATES = { pinned: "pinned", busy: "in use", idle: "idle" };
// Hundreds of empty boxes would say nothing that the count does not.
const MOST_BLANKS = 16;

/** By state, and then the largest first. A pinned adapter counts as pinned, even while in use. */
function occupants(agent) {
  const [pinned, inUse] = [new Set(agent.pinned), new Set(agent.inUse)];
  const activated = new Set(agent.activated);
  const all = agent.resident.map((name, index) => {
    // A name may be in two slots, with a canary or a new revision. Only the first has the pin.
    const [isPinned, isBusy] = [pinned.delete(name), inUse.has(name)];
    const state = isPinned ? "pinned" : isBusy ? "busy" : "idle";
    const size = agent.residentBytes[index];
    return { name, isBusy, state, size, isActivated: activated.has(name) };
  });
  all.sort((a, b) => b.size - a.size);
  return Object.keys(STATES).flatMap((state) => all.filter((one) => one.state === state));
}

function chip({ name, state, isBusy, size, isActivated }) {
  const use = state === "pinned" && isBusy ? "pinned, in use" : STATES[state];
  const words = [use, size > 0 && bytes(size), isActivated && "activated"].filter(Boolean);
  const attributes = { href: toAdapter(name), class: state, title: `${name}: ${words.join(", ")}` };
  return h("a.slot", attributes, h("span", name), h("small", words.join(" · ")));
}

const tally = (taken, state) => taken.filter((one) => one.state === state).length;
const chips = (taken, ...more) => h("div.chips", taken.map(chip), more);

function byCount(agent, taken, named) {
  const free = Math.max(agent.slots - taken.length, 0);
  const amounts = Object.keys(STATES).map((state) => [state, tally(taken, state)]);
  const key = ([state, amount]) => swatch(state, `${count(amount)} ${STATES[state]}`);
  const legend = h("div.legend", amounts.map(key), swatch("empty", `${count(free)} empty`));
  if (agent.slots > MOST_BLANKS || !named) {
    return [bar(agent.slots, ...amounts), legend, named?.length > 0 && chips(named)];
  }
  return [chips(named, Array.from({ length: free }, () => h("span.slot.vacant", "empty"))), legend];
}

function bySize({ adapterMemory: memory }, taken, named) {
  const amounts = Object.entries({ pinned: memory.pinned, busy: memory.inUse, idle: memory.idle });
  const key = ([state, size]) =>
    swatch(state, `${count(tally(taken, state))} ${STATES[state]}${size ? `, ${bytes(size)}` : ""}`);
  return [
    bar(memory.size, ...amounts),
    h("div.legend", amounts.map(key), swatch("empty", `${bytes(memory.free)} free for adapters`)),
    named?.length > 0 && chips(named),
  ];
}

/** For a list of agents. It names the adapters only if that takes at most `mostNamed` boxes. */
export function briefSlots(agent, mostNamed) {
  const taken = occupants(agent);
  const boxes = agent.fixedSlots ? agent.slots : taken.length;
  const show = agent.fixedSlots ? byCount : bySize;
  return h("div.slots", show(agent, taken, boxes <= mostNamed ? taken : null));
}

/** For an agent's own page. It names the first `mostNamed` adapters. */
export function slots(agent, mostNamed) {
  const taken = occupants(agent);
  const show = agent.fixedSlots ? byCount : bySize;
  return h("div.slots", show(agent, taken, taken.slice(0, mostNamed)));
}
