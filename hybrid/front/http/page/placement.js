// One model's devices, rates and events.
import { byId, element, patch, setText } from "./text.js";

const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
const rate = (value) => (value == null ? "–" : value.toFixed(1));

function drawDevice(plan, device, holds) {
  const { children = [], expert_bytes: expertBytes = [] } = plan.placement;
  const experts = expertBytes[children.indexOf(device.id)] ?? 0;
  const { weights_bytes: weights, context_bytes: context, compute_bytes: compute } = device.usage;
  const parts = Object.entries({ weights: weights - experts, experts, context, compute }).filter(([, bytes]) => bytes > 0);
  const bars = parts.map(([name, bytes]) => {
    const bar = element("span", name);
    bar.style.width = `max(3px, ${(100 * bytes) / device.capacity_bytes}%)`;
    return bar;
  });
  const names = { context: "KV cache", compute: "buffers" };
  const detail = parts.map(([name, bytes]) => `${names[name] ?? name} ${size(bytes)}`).join(", ");
  const held = device.held_bytes == null ? "" : `${size(device.held_bytes)} held now, `;
  const amounts = `${held}${size(device.bytes)} planned (${detail}), ${size(device.capacity_bytes)} available`;
  const label = element("p", "", element("b", "", device.id), ` ${device.name}${holds ? `: ${holds}` : ""}`);
  return element("div", "device", label, element("p", "quiet", amounts), element("div", "bar", ...bars));
}

function drawCopy(plan, { state, reason, cores_shared: shared, settings, holds }) {
  const sharing = shared ? ", on cores that other programs are using" : "";
  const summary = element("p", "", `${settings}: `, element("span", "state", state + sharing));
  const notes = [element("p", "error", reason ?? ""), ...plan.notes.map((note) => element("p", "quiet", note))];
  const devices = plan.devices.map((device) => drawDevice(plan, device, holds[device.id]));
  const onHost = plan.host.usage.weights_bytes;
  if (onHost >= 2 ** 20) devices.push(element("p", "quiet", `System memory also has ${size(onHost)} of embedding tables.`));
  return element("div", state === "serving" ? "copy" : "copy absent", summary, ...notes, ...devices);
}

function drawPrefill({ read_tokens: read, prompt_tokens: whole }) {
  const words = `Reading a prompt: ${read.toLocaleString()}${whole ? ` of ${whole.toLocaleString()}` : ""} tokens `;
  const bar = Object.assign(element("progress", ""), whole ? { max: whole, value: read } : {});
  return element("p", "", element("label", "", words, bar));
}

export function drawModel(status, plan, isOneOfSeveral) {
  const whose = isOneOfSeveral ? ` of ${status.model}` : "";
  setText(byId("placement-title"), `Placement${whose}`);
  setText(byId("speed-title"), `Tokens a second${whose}, for one user`);
  setText(byId("history-title"), `Events${whose}`);
  patch(byId("prefills"), status.prefills.map(drawPrefill));
  patch(byId("copies"), [plan, ...plan.replicas].map((copy, n) => drawCopy(copy, status.copies[n])));
  setText(byId("basis"), plan.predicted.measured ? "Predicted" : "Estimated");
  const expected = (phase) => (plan.predicted[`${phase}_range_tps`] ?? [plan.predicted[`${phase}_tps`]]).map(rate).join(" to ");
  const rows = ["prefill", "decode"].map((phase) => [phase, expected(phase), rate(status.live[`${phase}_tps`])]);
  patch(byId("rates"), rows.map((row) => element("tr", "", ...row.map((text) => element("td", "", text)))));
  const load =
    `The prediction is for prompts of ${plan.workload.prompt_tokens.toLocaleString()} tokens. Live rates are medians ` +
    `of recent requests, without prompts that were short or all but cached. ` +
    `Running: ${status.running}. Waiting: ${status.waiting}. Restarts: ${status.restarts}.`;
  setText(byId("load"), load);
  const events = status.events.map(({ time, text }) =>
    element("li", "", element("time", "", new Date(1000 * time).toLocaleTimeString()), text),
  );
  patch(byId("events"), events.reverse());
}
