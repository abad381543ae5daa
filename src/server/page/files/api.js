// Requests to the server that sent the page. Paths are relative, so that they hold behind a proxy.

const KEY_ITEM = "nibble-api-key";

// The key stays with this tab, and goes when the tab is closed.
export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// A header is made of bytes, so a key beyond ASCII goes as its UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  // Not `Authorization`, which a proxy in front may need for its own login.
  if (hasKey()) headers["X-Api-Key"] = asBytes(sessionStorage.getItem(KEY_ITEM));
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function getStats() {
  return (await request("stats", { signal: AbortSignal.timeout(5000) })).json();
}

// Yields the chunks of a streamed chat completion, and throws if it fails or is cut off.
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
}
