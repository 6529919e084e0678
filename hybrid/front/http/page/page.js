import { forgetChat, startChat } from "./chat.js";
import { drawModel } from "./placement.js";
import { startPulling } from "./pull.js";
import { Refusal, call, key } from "./server.js";
import { byId, element, patch, setText } from "./text.js";

const REFRESH_MS = 2000;
const PATIENCE_MS = 6000; // a server that is frozen still accepts connections
const CHOSEN = "hybrid-model";
let latest = 0;
let answeredAt = null;

const get = async (path) => (await call(path, AbortSignal.timeout(PATIENCE_MS))).json();
const chats = (model) => model.abilities?.includes("generation") ?? true;

function showHealth(text, className) {
  if (byId("health").textContent !== text) Object.assign(byId("health"), { textContent: text, className });
}

// Options are changed in place, so that a list that is open stays open.
function drawChoice(models) {
  const select = byId("model");
  const wanted = (id) => id === localStorage.getItem(CHOSEN);
  if ([...select.options].map((option) => option.value).join("\n") !== models.map(({ id }) => id).join("\n")) {
    select.replaceChildren(...models.map(({ id }) => new Option(id, id)));
  }
  if (models.length) select.value = (models.find(({ id }) => wanted(id)) ?? models.find(chats) ?? models[0]).id;
  models.forEach(({ id, state }, n) => {
    const label = state ? `${id} (${state})` : id;
    if (select.options[n].textContent !== label) select.options[n].textContent = label;
  });
  select.hidden = models.length < 2;
  return models[select.selectedIndex];
}

function draw(status, chosen, plan) {
  setText(byId("title"), (!status.models && status.model) || "hybrid");
  byId("several").hidden = !status.models?.length && !status.not_served?.length;
  for (const id of ["conversation", "placement", "speed", "history"]) byId(id).hidden = !chosen;
  const row = (name, words, className) => element("li", "", element("b", "", name), " ", element("span", className, words));
  patch(byId("models"), [
    ...(status.models ?? []).map(({ model, state, health }) => (health === "unavailable" ? row(model, health, "error") : row(model, state, "quiet"))),
    ...(status.not_served ?? []).map(({ model, reason }) => row(model, `not served: ${reason}`, "error")),
  ]);
  const own = (status.models ?? [status]).find(({ model }) => model === chosen?.root);
  if (own) drawModel(own, plan, Boolean(status.models));
}

async function look() {
  const [status, models] = await Promise.all(["status", "v1/models"].map(get));
  const chosen = drawChoice(models.data);
  return [status, chosen, chosen && (await get(`plan?model=${encodeURIComponent(chosen.root)}`))];
}

function drawFailure(error) {
  const refused = error instanceof Refusal;
  const locked = refused && error.status === 401;
  const loading = refused && error.status === 503;
  const wasOpen = byId("unlock").hidden;
  byId("unlock").hidden = !locked;
  byId("outage").hidden = locked;
  showHealth(locked ? "locked" : loading ? "loading" : "not answering", locked ? "" : loading ? "loading" : "unavailable");
  if (locked) {
    byId("main").hidden = true;
    byId("refusal").textContent = key.get() ? "The server does not accept this key." : "";
    if (wasOpen) byId("key").focus();
    return;
  }
  const since = answeredAt ? ` The figures below are from ${answeredAt.toLocaleTimeString()}.` : "";
  const words = (refused ? error.message : "The server does not answer.") + since;
  if (byId("outage").textContent !== words) byId("outage").textContent = words;
  byId("details").className = "stale";
  for (const state of document.querySelectorAll(".state, #models span")) state.textContent = "state unknown";
}

async function refresh() {
  const own = ++latest;
  const [answers, error] = await look().then(
    (all) => [all],
    (failure) => [null, failure],
  );
  if (own !== latest) return;
  byId("forget").hidden = !key.get();
  if (error) return drawFailure(error);
  const [status, chosen, plan] = answers;
  const wasHidden = byId("main").hidden;
  byId("unlock").hidden = byId("outage").hidden = true;
  byId("main").hidden = false;
  byId("details").className = "";
  answeredAt = new Date();
  showHealth(status.health, status.health);
  draw(status, chosen, plan);
  if (wasHidden) byId("message").focus({ preventScroll: true });
}

function useKey(value) {
  key.set(value.trim());
  byId("key").value = "";
  refresh();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value);
});
byId("forget").addEventListener("click", () => {
  forgetChat();
  useKey("");
});
function choose(model) {
  localStorage.setItem(CHOSEN, model);
  refresh();
}

byId("model").addEventListener("change", () => choose(byId("model").value));
startChat(refresh);
startPulling(choose);
for (;;) {
  if (!document.hidden || !latest) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
