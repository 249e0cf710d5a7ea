// Shows the page that the address names, and keeps it live.
//
// A page is a function of {name, query, redraw, reload}. It returns its `title`, a `load` that
// fetches what it needs, and a `view` of that. It may have `shown`, called after its first view,
// and `isFinal`, true once nothing can change.

import { adapterPage } from "./adapter-page.js";
import { adaptersPage } from "./adapters-page.js";
import { agentPage } from "./agent-page.js";
import { Refusal, describeFailure, identify, isReader, isTenant, needsToken } from "./api.js";
import { announce, h, render } from "./dom.js";
import { fleetPage } from "./fleet-page.js";
import { clock } from "./format.js";
import { drawFrame } from "./frame.js";
import { mayOpen, parseAddress } from "./links.js";
import { overviewPage } from "./overview-page.js";
import { button, empty, heading, notice } from "./parts.js";
import { playgroundPage } from "./playground-page.js";
import { Poller } from "./poller.js";
import { requestPage } from "./request-page.js";
import { requestsPage } from "./requests-page.js";
import { settingsPage } from "./settings-page.js";
import { takeTokenFromAddress } from "./token.js";

const SECTIONS = new Map([
  ["", { all: fleetPage }],
  ["agents", { all: fleetPage, one: agentPage, tab: "" }],
  ["adapters", { all: adaptersPage, one: adapterPage }],
  ["requests", { all: requestsPage, one: requestPage }],
  ["settings", { all: settingsPage, makesChanges: true }],
  ["playground", { all: playgroundPage }],
]);
const main = document.getElementById("page");
let visit = null;

function fixedPage(title, text) {
  return () => ({
    title,
    load: async () => {},
    isFinal: () => true,
    view: () => [heading(title), empty(text)],
  });
}

const lostPage = fixedPage("Not found", "The dashboard has no page at this address.");
const closedPage = fixedPage("Not in this view", "This page needs another token or API key.");

function pageAt({ section, name }) {
  const pages = SECTIONS.get(section);
  const open = name ? pages?.one : pages?.all;
  if (!open) return lostPage;
  // The router tells a tenant that there is no such adapter, and suggests one of its own.
  if (section !== "adapters" && !mayOpen(location.hash)) return closedPage;
  return open === fleetPage && isTenant() ? overviewPage : open;
}

function navigate(event) {
  takeTokenFromAddress();
  const { section, name, query } = parseAddress();
  const open = pageAt({ section, name });
  const poller = new Poller(() => refresh(next));
  const page = open({ name, query, redraw: draw, reload: () => poller.now() });
  const scroll = history.state?.scroll ?? 0;
  const next = { section, name, open, page, poller, loadedAt: null, failure: null, scroll };

  visit?.poller.stop();
  if (event) {
    main.focus({ preventScroll: true });
    announce(page.title);
  }
  visit = next;
  document.title = `${page.title} · Lorakeet`;
  draw();
  poller.now();
}

async function refresh(polled) {
  const isFirst = !polled.loadedAt;
  try {
    await identify();
    if (polled !== visit) return false;
    // The page was chosen before it was known who is looking.
    if (pageAt(polled) !== polled.open) {
      navigate();
      return false;
    }
    await polled.page.load();
    Object.assign(polled, { loadedAt: Date.now() / 1000, failure: null });
  } catch (failure) {
    polled.failure = failure;
  }
  if (polled !== visit) return false;
  draw();
  if (isFirst && polled.loadedAt) {
    scrollTo(0, polled.scroll);
    polled.page.shown?.();
  }
  return !needsToken(polled.failure) && !polled.page.isFinal?.();
}

function draw() {
  const { section, open, page, loadedAt, failure } = visit;
  const { tab = section, makesChanges } = SECTIONS.get(section) ?? {};
  const isMissing = failure instanceof Refusal && failure.status === 404;
  const outage = failure && !isMissing;
  let content = [heading(page.title), !failure && h("p.loading", "Loading…")];
  if (isMissing) content = [heading(page.title), empty("Not found", describeFailure(failure))];
  else if (loadedAt) content = page.view();
  render(main, makesChanges && isReader() ? readOnly(content) : content);
  drawFrame({ tab, showsProblems: open !== fleetPage });

  let pulse = !isMissing && loadedAt && !page.isFinal?.() && h("span.live", "Live");
  if (outage) pulse = h("span.offline", needsToken(failure) ? "Locked" : "Offline");
  render(document.getElementById("pulse"), pulse);
  render(document.getElementById("outage"), outage && h("p", describeOutage(visit)));
}

function readOnly([title, ...rest]) {
  const why = notice("info", "Read-only.", "Sign in with the admin token to change a setting.");
  return [title, why, h("fieldset.read-only", { disabled: true }, rest)];
}

function describeOutage({ failure, loadedAt, poller }) {
  if (needsToken(failure)) {
    return ["The router needs a token or an API key. ", button("Enter the token", () => poller.now())];
  }
  return [
    describeFailure(failure),
    " Trying again.",
    loadedAt && ` This page is as of ${clock(loadedAt)}.`,
  ];
}

function searchOnSlash(event) {
  const isTyping = event.target.matches("input:not([type=checkbox]), textarea");
  if (event.key !== "/" || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  const box = main.querySelector("[aria-keyshortcuts='/']");
  box?.focus();
  box?.select();
  if (!box) location.hash = "#/adapters?search";
}

document.getElementById("skip").addEventListener("click", (event) => {
  event.preventDefault(); // The fragment is the route.
  main.focus();
});
// The browser would restore it before the page has its content.
history.scrollRestoration = "manual";
addEventListener("scrollend", () => {
  if (visit.loadedAt) history.replaceState({ scroll: scrollY }, "");
});
addEventListener("keydown", searchOnSlash);
addEventListener("hashchange", navigate);
navigate();
