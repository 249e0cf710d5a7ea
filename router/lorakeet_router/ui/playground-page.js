import { json, listAdapters } from "./api.js";
import { Chat } from "./chat.js";
import { announce, h } from "./dom.js";
import { count, seconds } from "./format.js";
import { rememberQuery, toRequest } from "./links.js";
import { modelPicker } from "./model-picker.js";
import { agentLink, badge, button, choice, digest, empty, heading, link } from "./parts.js";

// These outlast the page, so that one can read an explanation and come back.
const chat = new Chat();
const options = { model: null, temperature: "0.7", maxTokens: "256", side: "", apiKey: "" };
let draft = "";

const SIDES = [["", "By share"], ["stable", "Stable"], ["canary", "Canary"]];
const FINISHES = { stopped: "Stopped", length: "Reached max tokens" };

function route({ id, agent, revision, side, usage, record, finish, isRunning }) {
  const cached = usage?.prompt_tokens_details.cached_tokens ?? record?.cachedTokens;
  const prompt = usage?.prompt_tokens ?? record?.promptTokens;
  const servedBy = record?.agent ?? agent;
  return h(
    "div.row.route",
    servedBy && h("span", "agent ", agentLink(servedBy)),
    revision && h("span", "revision ", digest(revision)),
    side === "canary" && badge("plain", "canary"),
    prompt > 0 && h("span", h("b", count(cached)), ` of ${count(prompt)} tokens cached`),
    record && h("span", "first token in ", h("b", seconds(record.firstTokenSeconds))),
    FINISHES[finish] && badge("plain", FINISHES[finish]),
    id && !isRunning && link(toRequest(id), "Explain"),
  );
}

function exchange(turn) {
  return [
    h("div.message.asked", h("h3.unseen", "You"), h("p", turn.prompt)),
    h(
      "div.message.answered",
      h("h3", turn.model),
      h("p", { class: turn.isRunning && "growing" }, turn.reply),
      turn.error && h("p.error", turn.error),
      route(turn),
    ),
  ];
}

export function playgroundPage({ query, redraw }) {
  let fleet, adapters, names;
  options.model = query.get("model") ?? options.model;

  const picker = modelPicker(redraw, (model) => {
    options.model = model;
    rememberQuery({ model });
  });
  const hasCanary = () => adapters.some((one) => one.name === options.model && one.canary);
  const transcript = () => document.querySelector(".transcript");
  const showEnd = () => transcript()?.scrollTo(0, transcript().scrollHeight);

  /** Keeps up with the reply, unless the reader has scrolled back. */
  function follow() {
    const box = transcript();
    if (!box) return;
    const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
    redraw();
    if (wasAtEnd) showEnd();
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (chat.isBusy || !draft.trim()) return;
    const prompt = draft;
    draft = "";
    document.getElementById("message").focus();
    showEnd();
    const turn = await chat.send(prompt, { ...options, side: hasCanary() && options.side }, follow);
    announce(turn.error ?? turn.reply);
  }

  function onkeydown(event) {
    if (event.key === "Escape") chat.stop();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }

  function option(label, name, attributes) {
    const oninput = (event) => (options[name] = event.target.value);
    return h("label.field", label, h("input", { value: options[name], oninput, ...attributes }));
  }

  function controls() {
    const chooseSide = (side) => {
      options.side = side;
      redraw();
    };
    const clear = () => {
      chat.clear();
      redraw();
    };
    return h(
      "div.card.body.stack.controls",
      picker(names, options.model),
      hasCanary() && h("div.field", "Side", choice("Side", SIDES, options.side, chooseSide)),
      h(
        "div.halves",
        option("Temperature", "temperature", { type: "number", min: 0, max: 2, step: "any" }),
        option("Max tokens", "maxTokens", { type: "number", min: 1 }),
      ),
      fleet.requiresKeys && [
        option("API key", "apiKey", { type: "password", autocomplete: "off", required: true }),
        h("p.note", "A tenant's key: the admin token cannot call a model. It is not stored."),
      ],
      button("New chat", clear),
    );
  }

  function conversation() {
    const log = { tabindex: 0, role: "region", "aria-label": "Conversation" };
    return h(
      "div.card.conversation",
      h(
        "div.transcript",
        log,
        chat.turns.map(exchange),
        !chat.turns.length &&
          empty("Chat with a model", "Each reply shows where it went, and links to why."),
      ),
      h(
        "div.composer",
        h("textarea", {
          id: "message",
          rows: 2,
          value: draft,
          placeholder: "Enter sends, and Shift+Enter adds a line",
          "aria-label": "Message",
          oninput: (event) => (draft = event.target.value),
          onkeydown,
        }),
        chat.isBusy
          ? button("Stop", () => chat.stop(), { "aria-keyshortcuts": "Escape" })
          : h("button.primary", "Send"),
      ),
    );
  }

  return {
    title: "Playground",
    async load() {
      [fleet, adapters] = await Promise.all([json("fleet"), listAdapters()]);
      const served = adapters.filter((one) => one.revision);
      names = [...fleet.baseModels, ...served.map((one) => one.name)];
      options.model ??= served[0]?.name ?? names[0];
    },
    shown: showEnd,
    view: () => [
      heading("Playground"),
      h("form.playground", { onsubmit }, controls(), conversation()),
    ],
  };
}
