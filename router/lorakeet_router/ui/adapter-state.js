// An adapter's state in a word or two.

import { badge } from "./parts.js";

const ON_ITS_WAY = ["Resolving", "Placing", "Pinning", "Publishing"];

export const isSuspended = (adapter) => adapter.reason === "Suspended";
/** A suspended adapter is as its owner wants it, so it does not count. */
export const isUnready = (adapter) => !adapter.ready && !isSuspended(adapter);

export function readyTone(adapter) {
  if (adapter.ready) return "good";
  // Agents may be starting, or may all be lost.
  if (adapter.reason === "NoAgents" || isSuspended(adapter)) return "warn";
  return ON_ITS_WAY.includes(adapter.reason) ? "info" : "bad";
}

export function readyBadge(adapter) {
  return badge(readyTone(adapter), adapter.ready ? "Ready" : adapter.reason);
}

export function pinBadge({ pin, pinnedReplicas }) {
  if (pin === "pinned") return badge("good", `Pinned ×${pinnedReplicas}`);
  if (pin === "pending") return badge("info", "Pin pending");
  return pin === "unmet" && badge("warn", "Pin unmet");
}
