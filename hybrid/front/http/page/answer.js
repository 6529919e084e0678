// One answer in the chat: its reasoning, its text as Markdown, and a note.
import { call } from "./server.js";
import { byId, element, patch, setText } from "./text.js";

const NEAR_END_PX = 40;
const RENDER_EVERY_MS = 100;

// The view follows the answer, unless the reader has scrolled up.
function following(change) {
  const turns = byId("turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < NEAR_END_PX;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

async function rendered(text) {
  try {
    const { html } = await (await call("markdown", AbortSignal.timeout(5000), { text })).json();
    const { content } = Object.assign(document.createElement("template"), { innerHTML: html });
    for (const link of content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
    return [...content.childNodes];
  } catch {
    return [element("p", "raw", text)];
  }
}

// Without HTTPS, only localhost has the clipboard's own interface.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const put = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
  document.addEventListener("copy", put, { once: true });
  return document.execCommand("copy");
}

export class Answer {
  thoughts = element("div", "");
  reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), this.thoughts);
  text = element("div", "assistant");
  note = element("span", "note quiet", "Waiting for the model…");
  copier = element("button", "copy-text", "Copy");
  view = element("div", "turn", this.reasoning, this.text, element("p", "", this.copier, this.note));
  drawing = null;

  constructor(message = { role: "assistant", content: "", reasoning_content: "" }) {
    this.message = message;
    Object.assign(this.reasoning, { hidden: true, open: !message.content });
    Object.assign(this.copier, { hidden: true, title: "Copy the text as the model wrote it" });
    this.copier.addEventListener("click", async () => {
      await copy(this.message.content);
      this.copier.textContent = "Copied";
      setTimeout(() => (this.copier.textContent = "Copy"), 1500);
    });
  }

  get begun() {
    return Boolean(this.message.content || this.message.reasoning_content);
  }

  add({ content, reasoning_content: reasoning }) {
    if (content && !this.message.content) this.reasoning.open = false;
    this.message.content += content ?? "";
    this.message.reasoning_content += reasoning ?? "";
    if (this.begun) this.drawing ??= this.keepUp();
  }

  // Laying out a long answer for every token would cost the server time, and leave the page none for Stop.
  async keepUp() {
    const length = () => this.message.content.length + this.message.reasoning_content.length;
    for (let drawn = 0; drawn !== length(); ) {
      const began = performance.now();
      drawn = length();
      await this.draw("");
      await new Promise((resolve) => setTimeout(resolve, Math.max(RENDER_EVERY_MS, 10 * (performance.now() - began))));
    }
    this.drawing = null;
  }

  async draw(note) {
    const own = (this.latest = {});
    this.lastNote ||= note;
    const nodes = this.message.content ? await rendered(this.message.content) : [];
    if (own !== this.latest) return;
    following(() => {
      setText(this.note, this.lastNote);
      setText(this.thoughts, this.message.reasoning_content);
      this.reasoning.hidden = !this.message.reasoning_content;
      this.copier.hidden = !this.message.content;
      patch(this.text, nodes);
    });
  }
}
