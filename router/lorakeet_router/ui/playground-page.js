import { Refusal, describeFailure, isTenant, json, listAdapters, needsToken, viewer } from "./api.js";
import { Chat, keyHeader } from "./chat.js";
import { announce, h } from "./dom.js";
import { count, seconds } from "./format.js";
import { parseAddress, rememberQuery, toRequest } from "./links.js";
import { modelPicker } from "./model-picker.js";
import { agentLink, badge, button, choice, digest, empty, heading, link } from "./parts.js";

// These outlast the page, so that one can read an explanation and come back.
const chat = new Chat();
const options = { model: null, temperature: "0.7", maxTokens: "256", side: "", apiKey: "" };
let draft = "";
let listedFor = null;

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

const needsKey = () => viewer().requiresKeys && !isTenant();

/** The models that a key may call, its tenant's own first, or why the key calls none. */
async function modelsOf(apiKey) {
  if (needsKey() && !apiKey.trim()) return { names: [] };
  try {
    const { tenant, models } = await json("models", { headers: keyHeader(apiKey) });
    const isOwn = (name) => name.startsWith(`${tenant}/`);
    return { names: models.toSorted((a, b) => isOwn(b) - isOwn(a)) };
  } catch (failure) {
    const isAboutKey = failure instanceof Refusal && failure.status === 401 && !needsToken(failure);
    if (!isAboutKey) throw failure;
    return { names: [], keyError: describeFailure(failure) };
  }
}

/** Enter in any box would submit the form, and send a message that is not finished. */
function ignoreEnter(event) {
  if (event.key === "Enter" && event.target.matches("input")) event.preventDefault();
}

export function playgroundPage({ query, redraw, reload }) {
  let adapters, names, keyError;
  options.model = query.get("model") ?? options.model;

  function chooseModel(model) {
    options.model = model;
    if (parseAddress().section === "playground") rememberQuery({ model });
  }

  const picker = modelPicker(redraw, chooseModel);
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
    if (turn.error && !turn.reply) {
      draft = [prompt, draft].filter(Boolean).join("\n");
      redraw();
    }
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

  function keyField() {
    const oninput = (event) => {
      options.apiKey = event.target.value;
      reload();
    };
    const attributes = { type: "password", autocomplete: "off", required: true, oninput };
    return h(
      "div.field",
      option("API key", "apiKey", { ...attributes, "aria-invalid": Boolean(keyError) }),
      keyError && h("p.error", keyError),
      h("p.note", "The admin token calls no model. A tenant's key lists its own, and is not stored."),
    );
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
      { onkeydown: ignoreEnter },
      needsKey() && keyField(),
      picker(names, options.model),
      hasCanary() && h("div.field", "Side", choice("Side", SIDES, options.side, chooseSide)),
      h(
        "div.halves",
        option("Temperature", "temperature", { type: "number", min: 0, max: 2, step: "any" }),
        option("Max tokens", "maxTokens", { type: "number", min: 1 }),
      ),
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
        // One button for both would send the draft if the reply ended just before the click.
        h("button.primary", { "aria-disabled": chat.isBusy }, "Send"),
        button("Stop", () => chat.stop(), {
          "aria-disabled": !chat.isBusy,
          "aria-keyshortcuts": "Escape",
        }),
      ),
    );
  }

  return {
    title: "Playground",
    async load() {
      const { apiKey } = options;
      [adapters, { names, keyError }] = await Promise.all([listAdapters(), modelsOf(apiKey)]);
      if (!names.length) return;
      // What was chosen before the key was given may be another tenant's.
      const isNewKey = needsKey() && apiKey !== listedFor;
      if (!options.model || (isNewKey && !names.includes(options.model))) chooseModel(names[0]);
      listedFor = apiKey;
    },
    shown: showEnd,
    view: () => [
      heading("Playground"),
      h("form.playground", { onsubmit }, controls(), conversation()),
    ],
  };
}
