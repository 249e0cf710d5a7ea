// An adapter's state in a word or two.

import { badge } from "./parts.js";

const ON_ITS_WAY = ["Resolving", "Placing", "Pinning", "Publishing"];

export function readyTone({ ready, reason }) {
  if (ready) return "good";
  // Agents may be starting, or may all be lost.
  if (reason === "NoAgents" || reason === "Suspended") return "warn";
  return ON_ITS_WAY.includes(reason) ? "info" : "bad";
}

export function readyBadge(adapter) {
  return badge(readyTone(adapter), adapter.ready ? "Ready" : adapter.reason);
}

export function pinBadge({ pin, pinnedReplicas }) {
  if (pin === "pinned") return badge("good", `Pinned ×${pinnedReplicas}`);
  if (pin === "pending") return badge("info", "Pin pending");
  return pin === "unmet" && badge("warn", "Pin unmet");
}
