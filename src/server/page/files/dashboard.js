// Shows a reply of /stats.

import { drawChart } from "./chart.js";
import { byId, element, fill } from "./dom.js";
import * as spell from "./spell.js";

const RATE_SECONDS = 5;

const sum = (values) => values.reduce((a, b) => a + b, 0);

function median(values) {
  const sorted = values.filter(Number.isFinite).sort((a, b) => a - b);
  return (sorted[Math.floor((sorted.length - 1) / 2)] + sorted[Math.floor(sorted.length / 2)]) / 2;
}

function showFacts(id, facts) {
  const pairs = Object.entries(facts).map(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
  fill(byId(id), ...pairs.flat());
}

function gauge(name, text, share) {
  const level = element("div");
  level.style.width = share > 0 ? `max(2px, ${100 * share}%)` : "0";
  const words = element("div", "row", element("span", "", name), element("span", "", text));
  return element("div", "gauge", words, element("div", "bar", level));
}

function showFigures({ seconds, requests, cache, running, waiting }) {
  fill(byId("output-rate"), spell.rate(sum(seconds.output_tokens.slice(-RATE_SECONDS)) / RATE_SECONDS));
  fill(byId("first-token"), spell.duration(median(requests.map((request) => request.first_token_seconds))));
  fill(byId("running"), spell.count(running));
  fill(byId("waiting"), `${spell.count(waiting)} waiting`);
  fill(byId("hits"), spell.percent(sum(cache.tiers.map((tier) => tier.hit_tokens)) / cache.sought_tokens));
}

// The charts span the fewest whole minutes that hold all that happened.
function showCharts(seconds) {
  const first = seconds.output_tokens.findIndex((tokens, i) => tokens || seconds.prefill_tokens[i]);
  const span = 60 * (first < 0 ? 1 : Math.ceil((seconds.output_tokens.length - first) / 60));
  const waits = seconds.first_token_microseconds.map((total, i) => total / 1e6 / seconds.first_tokens[i]);
  const rates = { spell: spell.compact, leastTop: 10 };
  drawChart(byId("output-chart"), seconds.output_tokens.slice(-span), rates);
  drawChart(byId("prefill-chart"), seconds.prefill_tokens.slice(-span), rates);
  drawChart(byId("first-token-chart"), waits.slice(-span), { spell: spell.duration, leastTop: 0.01, dots: true });
}

function showModel({ model, memory }) {
  document.title = `${model.name} · nibble`;
  fill(byId("model-name"), model.name);
  showFacts("model", {
    Family: model.family,
    Formats: model.formats.replace(/ \(\d.*?\)/g, ""), // without the count and size of each
    Device: model.ranks > 1 ? `${model.ranks} × ${model.device}` : model.device,
    Context: `${spell.count(model.max_len)} tokens`,
    ...(memory.gpu_bytes ? { "GPU memory": spell.bytes(memory.gpu_bytes) } : {}),
  });
  const parts = { Weights: memory.weight_bytes, Cache: memory.cache_bytes, Scratch: memory.scratch_bytes };
  const whole = memory.gpu_bytes || sum(Object.values(parts));
  const each = model.ranks > 1 ? " a rank" : "";
  const gauges = Object.entries(parts).map(([name, size]) => gauge(name, spell.bytes(size) + each, size / whole));
  fill(byId("memory"), ...gauges);
}

function showCache(cache) {
  const titles = { device: "Device", host: "Host", disk: "Disk" };
  const hits = cache.tiers.map((tier) => [
    `${titles[tier.name]} hits`,
    spell.percent(tier.hit_tokens / cache.sought_tokens),
  ]);
  showFacts("cache", {
    Capacity: `${spell.count(cache.capacity_tokens)} tokens`,
    "In use now": spell.percent(cache.in_use),
    ...Object.fromEntries(hits),
  });
  const gauges = cache.tiers.map(({ name, bytes, stored_bytes: stored }) =>
    gauge(titles[name], `${spell.bytes(stored)} of ${spell.bytes(bytes)}`, stored / bytes),
  );
  fill(byId("tiers"), ...gauges);
}

function showDrafts(drafts) {
  if (!drafts) {
    showFacts("drafts", { Source: "none" });
    fill(byId("positions"));
    return;
  }
  showFacts("drafts", {
    Source: drafts.source === "mtp" ? "MTP layer" : "prompt lookup",
    "Tokens a step": spell.rate(1 + drafts.accepted / drafts.entries),
    Accepted: spell.percent(drafts.accepted / drafts.drafted),
    "Estimated gain": spell.factor(drafts.plain_seconds / drafts.seconds),
  });
  // Steps choose their own depth, so most never reach the last positions.
  const columns = drafts.accepted_at.filter((accepted, i) => accepted || i === 0).map((accepted, i) => {
    const level = element("div");
    const column = element("div", "bar", level);
    const share = accepted / (drafts.with_drafts || 1);
    level.style.height = `${100 * share}%`;
    column.title = `Draft ${i + 1}: ${spell.percent(share)}`;
    return column;
  });
  const parts = [element("p", "note", "Accepted, by position"), element("div", "columns", ...columns)];
  fill(byId("positions"), ...(drafts.drafted ? parts : []));
}

function requestRow(request) {
  const { status } = request;
  const cell = (text, className) => element("td", className, text);
  return element(
    "tr",
    "",
    cell(spell.ago(request.seconds_ago)),
    cell(request.route, "wide"),
    cell(spell.count(request.prompt_tokens)),
    cell(spell.count(request.cached_tokens), "wide"),
    cell(spell.count(request.output_tokens)),
    cell(spell.duration(request.first_token_seconds)),
    cell(spell.rate(request.tokens_per_second), "wide"),
    status >= 400 ? cell(`error ${status}`, "failed") : cell(status ? request.finish_reasons : "cancelled"),
  );
}

export function showStats(stats) {
  showFigures(stats);
  showCharts(stats.seconds);
  showModel(stats);
  showCache(stats.cache);
  showDrafts(stats.drafts);
  fill(byId("requests"), ...stats.requests.map(requestRow));
  byId("no-requests").hidden = stats.requests.length > 0;
}
