// The chat box. Its conversation lives only in this tab.

import { streamChat } from "./api.js";
import { byId, element, fill } from "./dom.js";
import * as spell from "./spell.js";

let messages = [];
let pending = null; // the AbortController of the reply that is coming

// Keeps the newest text in view, unless the user has scrolled away from it.
function followOutput(change) {
  const turns = byId("turns");
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}

// Of Markdown only fenced code is set apart, as its indentation matters. The rest shows as it was written.
function withCodeBlocks(text) {
  return text.split(/\n{0,2}^ *```[^`\n]*$\n{0,2}/m).map((part, i) => (i % 2 ? element("pre", "", part) : part));
}

// An assistant's turn on the screen. Its thinking is open until the answer begins.
class Reply {
  reasoning = "";
  content = "";
  #thought = element("div", "text");
  #thinking = element("details", "", element("summary", "", "Thinking"), this.#thought);
  #answer = element("div", "text");
  #note = element("p", "note", "…");
  #frame = null;
  node = element("div", "assistant", this.#thinking, this.#answer, this.#note);

  constructor() {
    this.#thinking.hidden = true;
    this.#thinking.open = true;
  }

  // Tokens can come far faster than a screen shows them, so the text is laid out once a frame.
  add({ reasoning, content }) {
    this.reasoning += reasoning ?? "";
    this.content += content ?? "";
    this.#frame ??= requestAnimationFrame(() => followOutput(() => this.#draw()));
  }

  end(note, failed) {
    followOutput(() => {
      this.#draw();
      this.#note.textContent = note;
      this.#note.classList.toggle("failed", failed);
    });
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    const [thought, answer] = [this.reasoning.trim(), this.content.trim()];
    if (answer && !this.#answer.hasChildNodes()) this.#thinking.open = false;
    this.#thinking.hidden = !thought;
    fill(this.#thought, thought);
    fill(this.#answer, ...(answer ? withCodeBlocks(answer) : []));
  }
}

// Streams the answer to `messages` into the reply, and returns a line on how that went.
async function generate(reply, signal) {
  const fields = byId("think").checked ? { messages } : { messages, enable_thinking: false };
  const start = performance.now();
  let first, tokens, reason;
  for await (const { choices, usage } of streamChat(fields, signal)) {
    first ??= performance.now();
    tokens = usage?.completion_tokens ?? tokens;
    reason = choices[0]?.finish_reason ?? reason;
    reply.add(choices[0]?.delta ?? {});
  }
  const parts = [`${spell.count(tokens)} tokens`, `first in ${spell.duration((first - start) / 1000)}`];
  if (tokens > 1) parts.push(`${spell.rate((1000 * (tokens - 1)) / (performance.now() - first))} tokens/s`);
  if (reason === "length") parts.push("cut at the limit");
  return parts.join(" · ");
}

function setPending(controller) {
  pending = controller;
  byId("send").hidden = pending !== null;
  byId("stop").hidden = pending === null;
}

async function send() {
  const box = byId("message");
  const content = box.value;
  if (pending || !content.trim()) return;
  const conversation = messages; // "New chat" may replace it meanwhile
  const reply = new Reply();
  conversation.push({ role: "user", content });
  box.value = "";
  byId("turns").append(element("div", "user text", content), reply.node);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  setPending(new AbortController());
  try {
    reply.end(await generate(reply, pending.signal), false);
  } catch (error) {
    reply.end(pending.signal.aborted ? "Stopped." : error.message, !pending.signal.aborted);
  }
  setPending(null);

  if (reply.content || reply.reasoning) {
    conversation.push({ role: "assistant", content: reply.content, reasoning: reply.reasoning || null });
  } else {
    // Templates want the roles to alternate, so a message without an answer goes back into the box.
    conversation.pop();
    if (conversation === messages) box.value ||= content;
  }
}

export function offerThinking(thinks) {
  byId("thinking-switch").hidden = !thinks;
}

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  byId("stop").addEventListener("click", () => pending?.abort());
  byId("clear").addEventListener("click", () => {
    pending?.abort();
    messages = [];
    byId("turns").replaceChildren();
    byId("message").focus();
  });
}
