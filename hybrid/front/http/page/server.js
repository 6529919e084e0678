// Calls to the server, with the key that this browser keeps.
const STORED = "hybrid-api-key";

export const key = {
  get: () => localStorage.getItem(STORED) ?? "",
  set: (value) => (value ? localStorage.setItem(STORED, value) : localStorage.removeItem(STORED)),
};

export class Refusal extends Error {
  constructor({ message, code, n_prompt_tokens: tokens, n_ctx: context }, status) {
    super(message);
    Object.assign(this, { code, status, tokens, context });
  }
}

// Ollama's routes give only a message.
const refusalOf = (error, status) => new Refusal(typeof error === "string" ? { message: error } : error, status);

export async function call(path, signal, body) {
  // A header's value is bytes.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key.get()));
  const headers = bytes ? { Authorization: `Bearer ${bytes}` } : {};
  const response = await fetch(path, { headers, signal, method: body ? "POST" : "GET", body: body && JSON.stringify(body) });
  if (!response.ok) throw refusalOf((await response.json()).error, response.status);
  return response;
}

export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", part; !(part = await reader.read()).done; ) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => /^(data: )?{/.test(each))) {
      const event = JSON.parse(line.slice(line.indexOf("{")));
      if (event.error) throw refusalOf(event.error);
      yield event;
    }
  }
}
