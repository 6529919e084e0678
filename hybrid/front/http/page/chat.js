import { Answer } from "./answer.js";
import { Refusal, call, eventsOf } from "./server.js";
import { byId, element } from "./text.js";

const AFRESH = "Start a new chat.";
const STORED = "hybrid-chat"; // for this tab, until it is closed
let exchanges = [];
let running = null;
let unfinished = null;

function keep() {
  const open = unfinished?.answer.begun ? [{ turn: unfinished.turn, message: unfinished.answer.message, note: "Stopped." }] : [];
  const draft = (unfinished && !open.length && unfinished.turn.content) || byId("message").value;
  sessionStorage.setItem(STORED, JSON.stringify({ exchanges: [...exchanges, ...open], draft }));
}

function restore() {
  const kept = JSON.parse(sessionStorage.getItem(STORED)) ?? { exchanges: [], draft: "" };
  exchanges = kept.exchanges;
  byId("message").value = kept.draft;
  for (const { turn, message, note } of exchanges) {
    const answer = new Answer(message);
    byId("turns").append(element("div", "turn user", turn.content), answer.view);
    answer.draw(note);
  }
}

export function forgetChat() {
  [exchanges, unfinished] = [[], null];
  running?.abort();
  byId("turns").replaceChildren();
  byId("problem").textContent = "";
  keep();
}

// Returns what to say under the answer.
async function stream(answer, history, signal) {
  const body = { model: byId("model").value, messages: history, stream: true };
  let reason, rate;
  for await (const event of eventsOf(await call("v1/chat/completions", signal, body))) {
    answer.add(event.choices[0]?.delta ?? {});
    reason = event.choices[0]?.finish_reason ?? reason;
    rate = event.timings?.predicted_per_second ?? rate;
  }
  if (!reason) throw new TypeError("the stream ended early");
  if (reason === "length") return `Cut off: the context is full. ${AFRESH}`;
  if (!answer.message.content.trim()) return "The model has ended its turn without an answer.";
  return rate ? `${rate.toFixed(1)} tokens/s` : "";
}

function explained(error, content) {
  if (error.name === "AbortError") return "Stopped.";
  if (!(error instanceof Refusal)) return "The server does not answer.";
  if (error.code !== "context_length_exceeded") return error.message;
  const earlier = exchanges.reduce((sum, { turn, message }) => sum + turn.content.length + message.content.length, 0);
  const fitsAlone = (error.tokens * content.length) / (content.length + earlier) < error.context;
  return `${error.message} ${earlier && fitsAlone ? AFRESH : "Shorten the message."}`;
}

async function send(content) {
  const [box, turns, history] = [byId("message"), byId("turns"), exchanges];
  const [turn, question, answer] = [{ role: "user", content }, element("div", "turn user", content), new Answer()];
  box.value = byId("problem").textContent = "";
  turns.append(question, answer.view);
  turns.scrollTop = turns.scrollHeight;
  unfinished = { turn, answer };
  let note;
  try {
    note = await stream(answer, [...history.flatMap((each) => [each.turn, each.message]), turn], running.signal);
  } catch (error) {
    if (history !== exchanges) return; // a new chat has begun
    if (!answer.begun) {
      question.remove();
      answer.view.remove();
      box.value = [content, box.value].filter(Boolean).join("\n");
      byId("problem").textContent = error.name === "AbortError" ? "" : `Not sent. ${explained(error, content)}`;
      return;
    }
    note = `${error.name === "AbortError" ? "" : "Cut off. "}${explained(error, content)}`;
  } finally {
    unfinished = null;
  }
  history.push({ turn, message: answer.message, note });
  answer.draw(note);
}

function show(controller) {
  running = controller;
  byId("message").focus({ preventScroll: true });
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("turns").ariaBusy = Boolean(running);
}

export function startChat(onAnswered) {
  byId("chat").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running || !byId("message").value.trim()) return;
    show(new AbortController());
    await send(byId("message").value);
    show(null);
    onAnswered();
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("chat").requestSubmit();
  });
  // Stop takes the place of Send, so the second click of a double click lands on it.
  byId("stop").addEventListener("click", (event) => event.detail > 1 || running?.abort());
  byId("clear").addEventListener("click", () => {
    forgetChat();
    byId("message").focus();
  });
  addEventListener("pagehide", keep);
  restore();
}
