"use strict";
// Shows status.json. What a job says of itself only ever becomes a text node or a title.

const REFRESH_MS = 1000;
const MOST_ROWS = 50;
const MOST_CELLS = 5000;
const PHASES = ["detection", "restart", "quorum", "transfer", "first_commit"];
const TONES = {
  training: "good", finished: "good", present: "good", healing: "busy", following: "busy", "waiting for a quorum": "busy",
  spare: "idle", "not joined": "idle", left: "idle", draining: "warn", disconnected: "warn",
  stuck: "bad", silent: "bad", stalled: "bad", gone: "bad", "out of reach": "bad",
};
const URGENCY = ["bad", "warn", "busy", "idle", "good"];

const byId = (id) => document.getElementById(id);
let latest = null;

// Controls, and the marks that reverse the text around them, are shown by their numbers.
function visible(text) {
  return String(text).replace(/[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (character) => {
    const code = character.charCodeAt(0).toString(16).padStart(2, "0");
    return (code.length > 2 ? "\\u" : "\\x") + code;
  });
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.map((child) => (child instanceof Node ? child : visible(child))));
  return element;
}

function drawn(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// What has not changed is left alone, so that it keeps its selection, focus and scrolling.
function fill(id, children) {
  const parent = byId(id);
  children.forEach((child, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function duration(seconds) {
  if (seconds >= 7200) return `${(seconds / 3600).toFixed(1)} h`;
  if (seconds >= 120) return `${(seconds / 60).toFixed(1)} min`;
  return seconds >= 1 ? `${seconds.toFixed(1)} s` : `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");
const count = (number) => number.toLocaleString("en");
const span = (first, length) => (length > 1 ? `${first}-${first + length - 1}` : first);

function showState(text, tone, alerts) {
  byId("state").textContent = text;
  byId("state").className = `badge ${tone}`;
  document.title = `Muster: ${text}`;
  fill("alerts", alerts.map((alert) => make("li", tone, alert)));
}

function showSummary(job) {
  if (job.failure) showState("failed", "bad", [job.failure]);
  else if (job.finished) showState("finished", "good", []);
  else if (job.waiting.length) showState("waiting", "warn", job.waiting);
  else showState(job.quorum ? "training" : "no quorum yet", job.quorum ? "good" : "idle", []);

  const facts = [`quorum ${job.quorum}`];
  if (job.term) facts.push(`term ${job.term}`);
  if (job.nodes.connected) facts.push(`${job.nodes.connected} of ${job.nodes.expected} ranks at the store`);
  if (job.store.keys) facts.push(`${count(job.store.keys)} keys, ${size(job.store.bytes)}`);
  byId("facts").textContent = facts.join(" \u00b7 ");

  const rate = job.steps_per_second;
  const hasEnd = job.total_steps < 2 ** 60;
  const left = hasEnd && rate > 0 ? `${duration((job.total_steps - job.step) / rate)} to go` : "";
  const members = job.members.filter((member) => member.in_quorum).length;
  const slowest = job.stragglers[0];
  const tiles = [
    ["Step", count(job.step), hasEnd ? `of ${count(job.total_steps)}` : ""],
    ["Steps per second", Number(rate.toPrecision(3)), left],
    ["Goodput", job.goodput === null ? "-" : `${(100 * job.goodput).toFixed(1)}%`, `${duration(job.lost_seconds)} lost`],
    ["Checkpoint", job.checkpoint ? count(job.checkpoint.step) : "-", job.checkpoint ? `${duration(job.checkpoint.age_seconds)} ago` : ""],
    ["Members", count(members), `of ${count(job.members.length)}`],
    ["Failures", count(job.failures), ""],
    ["Stragglers", count(job.stragglers.length), slowest ? `rank ${slowest.rank}: ${slowest.slowdown.toFixed(1)}\u00d7` : ""],
  ];
  fill("tiles", tiles.map(([name, value, note]) =>
    make("div", "", make("dt", "", name), make("dd", "", `${value} `, make("small", "", note)))));
}

function showChart(job) {
  if (job.steps.length < 2) return fill("chart", [drawn("text", { y: 20 }, "No steps yet")]);
  const { width, height } = byId("chart").getBoundingClientRect();
  const steps = job.steps.map(([, step]) => step);
  const [lowest, highest] = [Math.min(...steps), Math.max(...steps)];
  const start = job.steps[0][0];
  const end = job.finished ? job.steps.at(-1)[0] : job.time;
  const [margin, floor] = [12 + 7 * count(highest).length, height - 18];
  const x = (time) => margin + ((width - margin - 2) * (time - start)) / Math.max(end - start, 1e-3);
  const y = (step) => floor - ((floor - 6) * (step - lowest)) / Math.max(highest - lowest, 1);
  const marks = job.timeline
    .filter((entry) => entry.time >= start && ["quorum_formed", "quorum_broken"].includes(entry.event))
    .map((entry) => drawn("line", { x1: x(entry.time), x2: x(entry.time), y2: floor, class: entry.trouble ? "bad" : "idle" }));
  const points = [...job.steps, [end, steps.at(-1)]].map(([time, step]) => `${x(time)},${y(step)}`);
  fill("chart", [
    drawn("text", { y: 12 }, count(highest)), drawn("text", { y: floor }, count(lowest)),
    drawn("text", { x: margin, y: height - 2 }, clock(start)),
    drawn("text", { x: width, y: height - 2, "text-anchor": "end" }, clock(end)),
    ...marks, drawn("polyline", { points: points.join(" ") }),
  ]);
}

function describeMembers(job) {
  const slowdowns = new Map(job.stragglers.map(({ rank, slowdown }) => [rank, slowdown]));
  return job.members.map((member) => {
    const notes = [member.activity];
    if (member.draining) notes.push("draining");
    if (slowdowns.has(member.rank)) notes.push(`straggler (${slowdowns.get(member.rank).toFixed(1)}\u00d7)`);
    if (member.in_quorum && member.slowdown > 1) notes.push(`smaller share (${member.slowdown.toFixed(1)}\u00d7 as slow)`);
    const tone = TONES[member.activity] ?? "idle";
    return { ...member, text: notes.join(", "), tone: tone === "good" && notes.length > 1 ? "warn" : tone };
  });
}

function memberRow(member, job) {
  const buttons = ["Drain", "Restart"].map((label) => {
    const button = make("button", "", label);
    Object.assign(button.dataset, { rank: member.rank, action: label.toLowerCase() });
    button.hidden = !member.connected || member.draining;
    return button;
  });
  return make("tr", "",
    make("td", "", span(member.rank, job.ranks_per_replica)), make("td", "", member.name), make("td", "", member.host),
    make("td", `dot ${member.tone}`, member.text), make("td", "number", count(member.step)),
    make("td", "number", member.own_seconds ? duration(member.own_seconds) : ""), make("td", "", ...buttons));
}

// Those in trouble come first, so that a few rows tell of any number.
function showMembers(job) {
  const members = describeMembers(job);
  const wanted = byId("filter").value.trim().toLowerCase();
  const matches = (member) => (/^\d+$/.test(wanted) ? member.rank === Number(wanted)
    : `${member.name} ${member.host} ${member.text}`.toLowerCase().includes(wanted));
  const rows = members.filter(matches).sort((a, b) => URGENCY.indexOf(a.tone) - URGENCY.indexOf(b.tone));
  fill("members", rows.slice(0, MOST_ROWS).map((member) => memberRow(member, job)));
  const notes = rows.length > MOST_ROWS ? [`And ${count(rows.length - MOST_ROWS)} more. Filter to find one.`] : [];
  if (job.torchft.length) notes.push(`${count(job.torchft.length)} torchft replicas are on the page /status.`);
  byId("more").textContent = notes.join(" ");
  const cells = members.length > MOST_CELLS ? members.filter((member) => member.tone !== "good") : members;
  fill("grid", cells.slice(0, MOST_CELLS).map((member) => {
    const cell = make("i", member.tone);
    cell.title = visible(`rank ${member.rank} ${member.name}: ${member.text}`);
    cell.dataset.rank = member.rank;
    return cell;
  }));
}

// Workers that are at the same place are shown together. They stay until the next answer.
function showStacks(job) {
  const places = new Map();
  for (const { rank, stack } of job.members) if (stack) places.set(stack, [...(places.get(stack) ?? []), rank]);
  if (!places.size) return;
  fill("stacks", [...places].map(([stack, ranks]) => make("div", "", make("b", "", `Rank ${ranks.join(", ")}`),
    ...stack.trimEnd().split("\n").map((line) => make("code", "", line)))));
}

function showRecoveries(job) {
  const total = (recovery) => PHASES.reduce((sum, phase) => sum + (recovery.phases[phase] ?? 0), 0);
  const longest = Math.max(...job.recoveries.map(total));
  const items = [...job.recoveries].reverse().map((recovery) => {
    const phases = PHASES.filter((phase) => recovery.phases[phase]);
    const bar = make("div", "bar", ...phases.map((phase) => {
      const part = make("i", phase);
      part.style.width = `${(100 * recovery.phases[phase]) / longest}%`;
      return part;
    }));
    const details = phases.map((phase) => `${phase.replace("_", " ")} ${duration(recovery.phases[phase])}`);
    if (recovery.bytes) details.push(`${size(recovery.bytes)} from ${recovery.sources.length} members`);
    const outcome = recovery.done ? `was back in ${duration(total(recovery))}` : "is not back yet";
    const stall = recovery.survivors_resumed === null ? "" : `; the others went on after ${duration(recovery.survivors_resumed)}`;
    const item = make("li", "", make("time", "", clock(recovery.began)), " ", make("b", "", `Rank ${recovery.rank}`),
      ` ${outcome}${stall}`, bar, make("span", "faint", details.join(", ") || recovery.cause));
    item.title = visible(recovery.cause);
    return item;
  });
  fill("recoveries", items.length ? items : [make("li", "faint", "No member has failed.")]);
}

function showHistory(job) {
  const hosts = [...job.hosts].sort((a, b) => URGENCY.indexOf(TONES[a.state]) - URGENCY.indexOf(TONES[b.state]));
  fill("hosts", hosts.slice(0, MOST_ROWS).map((host) => make("tr", "", make("td", "", host.node), make("td", "", host.name),
    make("td", "", span(host.first_rank, host.workers)), make("td", `dot ${TONES[host.state] ?? "idle"}`, host.state))));
  fill("timeline", [...job.timeline].reverse().map((entry) =>
    make("li", "", make("time", "", clock(entry.time)), make("span", entry.trouble ? "warn" : "", entry.message))));
}

// The key stays in this tab, and is sent only by this script, so no other site can use it.
async function call(path, method = "GET") {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { method, headers, signal: AbortSignal.timeout(5000) });
  // Another key may have been typed since.
  if (response.status === 401 && key === sessionStorage.getItem("key")) {
    sessionStorage.removeItem("key");
    byId("login").hidden = false;
  }
  return response;
}

async function operate(path) {
  const answer = await call(path, "POST").then((response) => response.text(), String);
  byId("outcome").textContent = visible(answer.trim());
}

// From a link, or by itself. Anything else may be the job's token, which must not be sent.
function takeKey(text) {
  const key = text.match(/page-[0-9a-f]{32}/)?.[0];
  if (key) sessionStorage.setItem("key", key);
  if (key) byId("login").hidden = true;
}

function takeKeyOfLink() {
  takeKey(location.hash);
  history.replaceState(null, "", location.pathname);
}

async function refresh() {
  try {
    const response = await call("status.json");
    if (!response.ok) throw new Error(await response.text());
    latest = await response.json();
    byId("job").hidden = false;
    byId("job").className = "";
    for (const show of [showSummary, showChart, showMembers, showStacks, showRecoveries, showHistory]) show(latest);
  } catch (error) {
    const since = latest ? ` What is shown is from ${clock(latest.time)}.` : "";
    const why = error.name === "Error" ? error.message.trim() : "The coordinator does not answer.";
    showState("no data", "bad", [why + since]);
    byId("job").className = "stale";
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  takeKey(byId("key").value);
  byId("key").value = "";
});
addEventListener("hashchange", takeKeyOfLink);
byId("filter").addEventListener("input", () => showMembers(latest));
byId("grid").addEventListener("click", ({ target }) => {
  byId("filter").value = target.dataset.rank ?? "";
  showMembers(latest);
});
byId("members").addEventListener("click", async ({ target }) => {
  const { rank, action } = target.dataset;
  const question = action === "drain" ? `Have rank ${rank} leave the job after its next step?` : `Restart rank ${rank}?`;
  if (rank !== undefined && confirm(question)) await operate(`${action}?rank=${rank}`);
});
byId("ask").addEventListener("click", () => operate("stacks"));
fill("legend", PHASES.map((phase) => make("span", `dot ${phase}`, phase.replace("_", " "))));
takeKeyOfLink();
refresh();
