// Calls to the router's admin port.

import { sentence } from "./format.js";
import { askForToken, forHeader, startAfresh, token } from "./token.js";

const TIMEOUT_MS = 10_000;
// The router may wait 30 s for the operator, and its answer says more than a timeout would.
const CHANGE_TIMEOUT_MS = 40_000;

/** The router answered, and said no. */
export class Refusal extends Error {
  constructor(response, error) {
    super(error?.message ?? `The router answered with status ${response.status}.`);
    this.status = response.status;
    // The playground's 401 may be about its API key.
    const takesKey = /^\/admin\/(chat|models)$/.test(new URL(response.url).pathname);
    this.needsToken = takesKey ? error?.code === "admin_token_needed" : this.status === 401;
    this.fields = error?.fields;
    this.requestId = response.headers.get("x-request-id");
  }
}

/** A call with a `signal` of its own has no deadline. */
export async function call(path, { method = "GET", body, headers, signal } = {}) {
  for (;;) {
    const bearer = token();
    const response = await fetch(`/admin/${path}`, {
      method,
      body: body && JSON.stringify(body),
      cache: "no-store",
      signal: signal ?? AbortSignal.timeout(method === "PATCH" ? CHANGE_TIMEOUT_MS : TIMEOUT_MS),
      headers: {
        ...headers,
        ...(body && { "content-type": "application/json" }),
        ...(bearer && { authorization: `Bearer ${forHeader(bearer)}` }),
      },
    });
    if (response.ok || response.status === 304) return response;
    const refusal = new Refusal(response, (await response.json().catch(() => null))?.error);
    if (!needsToken(refusal)) throw refusal;
    const hasNewToken = token() && token() !== bearer;
    if (!hasNewToken && !(await askForToken())) throw refusal;
    if (path !== "viewer") await identify();
  }
}

export const needsToken = (error) => Boolean(error?.needsToken);

export async function json(path, options) {
  return (await call(path, options)).json();
}

let known = null;

/** {role, tenant, requiresKeys, problems, problemCount}, or null until the router has said. */
export const viewer = () => known;
export const isTenant = () => known?.role === "tenant";
export const isReader = () => known?.role === "reader";

/** Asks the router whose view this is. */
export async function identify() {
  const latest = await json("viewer");
  if (known && known.tenant !== latest.tenant) {
    startAfresh();
    await new Promise(() => {}); // Nothing more is drawn until the page has gone.
  }
  known = latest;
}

let adapters = { tag: null, rows: null };

/** The same array for as long as nothing changes. */
export async function listAdapters() {
  const headers = adapters.tag && { "if-none-match": adapters.tag };
  const response = await call("adapters", { headers });
  if (response.status !== 304) {
    adapters = { tag: response.headers.get("etag"), rows: (await response.json()).adapters };
  }
  return adapters.rows;
}

export function describeFailure(error) {
  return error instanceof Refusal ? sentence(error.message) : "The router did not answer.";
}

export function describeFailedChange(error) {
  if (error instanceof Refusal) return describeFailure(error);
  return "No answer came, so the change may or may not be saved. If it is, it will show here.";
}
