// Figures as people read them. One that is not known is a dash.

export const UNKNOWN = "–";
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

function formatter(options) {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? UNKNOWN : format(value));
}

export const count = formatter({ maximumFractionDigits: 0 });
export const compact = formatter({ notation: "compact", maximumFractionDigits: 1 });
export const rounded = formatter({ maximumSignificantDigits: 3 });
const tenths = formatter({ maximumFractionDigits: 1 });

export function seconds(value) {
  if (value == null) return UNKNOWN;
  if (value < 0) return `−${seconds(-value)}`;
  if (value < 0.01) return `${tenths(value * 1000)} ms`;
  if (value < 0.9995) return `${count(value * 1000)} ms`;
  if (value < 120) return `${rounded(value)} s`;
  return value < 7200 ? `${tenths(value / 60)} min` : `${tenths(value / 3600)} h`;
}

export function bytes(value) {
  if (value == null) return UNKNOWN;
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), BYTE_UNITS.length - 1);
  const scaled = value / 1024 ** power;
  return `${scaled < 100 ? tenths(scaled) : count(scaled)} ${BYTE_UNITS[power]}`;
}

export function percent(share) {
  if (share == null) return UNKNOWN;
  return share > 0 && share < 0.001 ? "<0.1%" : `${(share < 0.1 ? tenths : count)(share * 100)}%`;
}

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const shortDigest = (digest) => digest?.replace("sha256:", "").slice(0, 12) ?? UNKNOWN;
export const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
export const sum = (items, valueOf) => items.reduce((all, item) => all + (valueOf(item) ?? 0), 0);

export function dateAndClock(time) {
  const day = new Date(time * 1000).toLocaleDateString("en-GB", { dateStyle: "medium" });
  return `${day}, ${clock(time)}`;
}

export function sentence(text) {
  return text && text[0].toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
}

/** "a, b, c and 61 more". */
export function some(names, most = 3) {
  const rest = names.length - most;
  return names.slice(0, most).join(", ") + (rest > 0 ? ` and ${count(rest)} more` : "");
}

export const TIER_NAMES = { device: "Device", ram: "RAM", fast: "Fast disk", cold: "Cold disk" };
export const LEVEL_NAMES = { slot: "in a slot", ram: "in RAM", disk: "on disk", absent: "absent" };
