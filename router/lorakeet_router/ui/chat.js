// A conversation through the router, as a client would have it.

import { call, describeFailure, json } from "./api.js";
import { forHeader } from "./token.js";

/** The header that says which tenant the playground calls as. */
export const keyHeader = (apiKey) => ({ "x-lorakeet-api-key": forHeader(apiKey.trim()) });

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

export class Chat {
  /** Each is {prompt, reply, model}, and what became known of the request. */
  turns = [];
  #stopper = null;

  get isBusy() {
    return this.#stopper !== null;
  }

  stop() {
    this.#stopper?.abort();
  }

  clear() {
    this.stop();
    this.turns = [];
  }

  /** Calls `changed` as the reply grows, and returns the turn. */
  async send(prompt, options, changed) {
    // Templates need the roles to alternate, so a prompt that got no reply is left out.
    const messages = this.turns
      .filter((turn) => turn.reply)
      .flatMap((turn) => [
        { role: "user", content: turn.prompt },
        { role: "assistant", content: turn.reply },
      ]);
    messages.push({ role: "user", content: prompt });
    const turn = { prompt, reply: "", model: options.model, isRunning: true };
    const { signal } = (this.#stopper = new AbortController());
    this.turns.push(turn);
    changed();
    try {
      await stream(turn, messages, options, signal, changed);
    } catch (failure) {
      if (signal.aborted) turn.finish = "stopped";
      else turn.error = describeFailure(failure);
      turn.id ??= failure.requestId;
    }
    turn.isRunning = false;
    this.#stopper = null;
    changed();
    if (turn.id && !turn.error) {
      // The reply is whole without it.
      turn.record = await json(`requests/${encodeURIComponent(turn.id)}`).catch(() => null);
      changed();
    }
    return turn;
  }
}

async function stream(turn, messages, options, signal, changed) {
  const { model, temperature, maxTokens, side, apiKey } = options;
  const response = await call("chat", {
    method: "POST",
    signal,
    headers: {
      ...(side && { "x-lorakeet-side": side }),
      ...keyHeader(apiKey),
    },
    body: {
      model: model ?? "",
      messages,
      temperature: temperature === "" ? null : Number(temperature),
      max_tokens: maxTokens === "" ? null : Number(maxTokens),
      stream: true,
      stream_options: { include_usage: true },
    },
  });
  turn.id = response.headers.get("x-request-id");
  for (const name of ["agent", "revision", "side"]) {
    turn[name] = response.headers.get(`x-lorakeet-${name}`);
  }
  for await (const { choices, usage, error } of events(response)) {
    turn.reply += choices?.[0]?.delta.content ?? "";
    turn.finish ??= choices?.[0]?.finish_reason;
    turn.usage ??= usage;
    turn.error ??= error?.message;
    changed();
  }
  if (!turn.finish) turn.error ??= "The reply was cut off.";
}
