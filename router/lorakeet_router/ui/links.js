// Addresses inside the dashboard.

import { isReader, isTenant, viewer } from "./api.js";

export const escapePath = (name) => name.split("/").map(encodeURIComponent).join("/");

export const toAdapter = (name) => `#/adapters/${escapePath(name)}`;
export const toAgent = (name) => `#/agents/${encodeURIComponent(name)}`;
export const toRequest = (id) => `#/requests/${encodeURIComponent(id)}`;

/** Whether the viewer has a page at this address. The router is what refuses the data. */
export function mayOpen(address) {
  const { section, name } = parseAddress(address);
  if (!isTenant()) return !(isReader() && section === "playground");
  if (section === "adapters") return !name || name.startsWith(`${viewer().tenant}/`);
  return ["", "requests", "playground"].includes(section);
}

/** Empty values are left out. */
export function withQuery(path, values) {
  const query = String(new URLSearchParams(Object.entries(values).filter(([, value]) => value)));
  return query ? `${path}?${query}` : path;
}

/** Keeps a page's filters in its address, without adding a step for the back button. */
export function rememberQuery(values) {
  history.replaceState(history.state, "", withQuery(location.hash.split("?")[0], values));
}

/** `#/adapters/team/sql?a=b` is the section "adapters", with the name "team/sql". */
export function parseAddress(address = location.hash) {
  const [, section, name, query] = address.match(/^#?\/?([^/?]*)\/?([^?]*)(.*)$/);
  return { section, name: unescaped(name), query: new URLSearchParams(query) };
}

function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
