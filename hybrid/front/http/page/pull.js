// Choosing a model by its table, and pulling it.
import { Refusal, call, eventsOf } from "./server.js";
import { byId, element } from "./text.js";

let running = null;

// Runs one step at a time, and says how it has ended.
async function working(words, step) {
  running?.abort();
  const own = (running = new AbortController());
  const say = (text, className = "quiet") => Object.assign(byId("pull-state"), { textContent: text, className });
  say(words);
  byId("pull-stop").hidden = false;
  try {
    say(await step(own.signal, say));
  } catch (error) {
    if (error.name !== "AbortError") say(error instanceof Refusal ? error.message : "The server does not answer.", "error");
    else if (own === running) say("Stopped. A download goes on from there when it is pulled again.");
  }
  if (own === running) byId("pull-stop").hidden = byId("pull-progress").hidden = true;
}

function pull(model, onPulled) {
  return working(`Pulling ${model}…`, async (signal, say) => {
    for await (const { status, total, completed, model: name } of eventsOf(await call("api/pull", signal, { model }))) {
      if (name) return onPulled(name), `${name} is served.`;
      if (!total) continue;
      Object.assign(byId("pull-progress"), { hidden: false, max: total, value: completed });
      say(completed < total ? `${status}: ${Math.floor((100 * completed) / total)}%` : "Checking and planning it…");
    }
    throw new TypeError("the stream ended early");
  });
}

function drawRow({ name, cells, runs, best }, columns, onPulled) {
  const made = cells.map((text) => element("td", "", text));
  if (best) made[0].append(" ", element("b", "", "(best that fits)"));
  if (!runs) Object.assign(made.at(-1), { colSpan: columns - cells.length + 2, className: "why" });
  const button = Object.assign(element("button", "", "Pull"), { ariaLabel: `Pull ${name}` });
  button.addEventListener("click", () => pull(name, onPulled));
  return element("tr", "", ...made, ...(runs ? [element("td", "", button)] : []));
}

export function startPulling(onPulled) {
  const model = () => byId("repository").value.trim();
  byId("pull").addEventListener("submit", (event) => {
    event.preventDefault();
    if (event.submitter?.id === "pull-now") return model() && pull(model(), onPulled);
    return working("Planning…", async (signal) => {
      byId("offers").replaceChildren();
      const { columns, rows, notes } = await (await call("compare", signal, { model: model() })).json();
      const head = element("tr", "", ...columns.map((text) => element("th", "", text)), element("td", ""));
      byId("offers").replaceChildren(head, ...rows.map((row) => drawRow(row, columns.length, onPulled)));
      return notes.join(" ");
    });
  });
  byId("pull-stop").addEventListener("click", () => running?.abort());
}
