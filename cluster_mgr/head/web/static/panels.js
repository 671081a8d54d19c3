// Turns an overview into the page's panels.

import { button, byId, dim, el, show, table } from "./dom.js";

const NOUNS = { cpus: "CPUs", gpus: "GPUs", memory: "Memory" };
const NODE_STATES = ["alive", "cordoned", "draining", "drained", "left", "lost"];
const BAD_ENDS = ["killed", "crashed", "out_of_memory", "time_limit", "fenced", "node_lost", "expired"];
const HUES = [212, 150, 275, 185, 320, 95, 240, 55];
const hues = new Map();

const number = (count) => (count ?? 0).toLocaleString("en");
const percent = (part) => `${(100 * Math.min(1, Math.max(0, part))).toFixed(2)}%`;
const badge = (state) => el("span", { class: `badge ${state}` }, state);
const link = (action, name, text) => button(action, name, text ?? name, { class: "link" });
const clock = (at) => new Date(1000 * at).toLocaleTimeString([], { hourCycle: "h23" });

export function showOverview(overview, wanted) {
  show(byId("summary"), summary(overview));
  show(byId("states"), stateFilter(overview.states.nodes, wanted.state));
  show(byId("nodes"), nodes(overview.nodes, overview.now, wanted));
  list("waiting", overview.waiting, "Nothing waits.", ["Oldest", "Wants", "Why"], (row) => [
    [link("why", row.id), dim(`${row.user} in ${row.queue}, for ${row.age}`)],
    [row.wants, row.leases > 1 && dim(`${number(row.leases)} leases in all`)],
    el("div", { class: "why" }, row.why),
  ]);
  list("queues", overview.queues, "", ["Queue", "Held / deserved", "Waits for"], (row) => [
    [link("why", row.name), dim(row.terms)],
    row.shares.length ? row.shares.map(meter) : dim("idle"),
    row.waiting,
  ]);
  const headings = ["Job", "Name", "State", "User", "Queue", "Attempts", "Age", "Nodes", "Why", ""];
  list("jobs", overview.jobs, "No jobs.", headings, (row) => [
    link("why", row.id), el("span", { class: "name" }, row.name), [badge(row.state), " ", row.items], row.user, row.queue,
    row.attempts, row.age, row.nodes, row.reason, button("logs", row.id, "Logs"),
  ]);
  list("services", overview.services, "No services.", ["Name", "State", "Ready", "Revision", "Nodes", ""], (row) => [
    link("why", row.name), [badge(row.state), row.reason && dim(row.reason)], row.ready, row.revision, row.nodes,
    button("logs", `service:${row.name}`, "Logs"),
  ]);
  list("actors", overview.actors, "No actors.", ["Actor", "Class", "State", "Node", "Moves"], (row) => [
    link("why", row.id), row.kind, [badge(row.state), row.reason && dim(row.reason)], row.node, row.moves,
  ]);
  list("events", { rows: overview.events }, "Nothing has happened.", ["Time", "Event", ""], (row) => [
    clock(row.at), el("span", { class: "whole" }, row.kind), dim(row.text),
  ]);
}

function list(id, { rows, count }, whenEmpty, headings, cells) {
  const rest = count > rows.length && dim(`${number(count - rows.length)} more are not shown.`);
  show(byId(id), rows.length ? [table(headings, rows.map(cells)), rest] : dim(whenEmpty));
}

function summary({ states, use, longest_wait }) {
  const tile = (title, figure, below) => el("div", { class: "tile" }, dim(title), el("strong", null, figure), below);
  const { queued, ...held } = states.leases;
  const outOfUse = NODE_STATES.slice(1).filter((state) => states.nodes[state]);
  return [
    tile("Nodes alive", number(states.nodes.alive), dim(outOfUse.map((s) => `${number(states.nodes[s])} ${s}`).join(", "))),
    use.slice(0, 5).map(({ name, part, text }) => tile(NOUNS[name] ?? name, text, bar(part))),
    tile("Leases", number(Object.values(held).reduce((a, b) => a + b, 0)), dim(held.revoking && `${number(held.revoking)} revoking`)),
    tile("Waiting", number(queued), dim(queued && `the oldest for ${longest_wait}`)),
    tile("Jobs running", number(states.jobs.running), dim(states.jobs.queued && `${number(states.jobs.queued)} queued`)),
  ];
}

function stateFilter(counts, chosen) {
  const chip = (state, text) => button("state", state, text, { class: "chip", "aria-pressed": String(state === (chosen ?? "")) });
  const present = NODE_STATES.filter((state) => counts[state] || state === chosen);
  return [chip("", "all"), present.map((state) => chip(state, `${state} ${number(counts[state])}`))];
}

function bar(part) {
  return el("div", { class: part > 1.001 ? "bar over" : "bar" }, el("div", { style: `width: ${percent(part)}` }));
}

function meter({ name, part, text }) {
  return el("div", { class: "meter" }, el("span", { class: "dim" }, NOUNS[name] ?? name), bar(part), el("span", null, text));
}

function nodes({ rows, count, page, page_size, map }, now, wanted) {
  if (!rows.length) return dim(wanted.search || wanted.state ? "No node matches." : "No node has joined. Start one with `leaselet agent`.");
  const first = page * page_size;
  const squares = map.map(([name, state, full]) => el("i", {
    class: state, title: `${name}: ${state}`, "data-action": "find", "data-name": name,
    style: state === "alive" && `opacity: ${0.25 + 0.75 * full}`,
  }));
  const ticks = [0, 1, 2, 3, 4].map((n) => el("span", null, n < 4 ? clock(now - wanted.last_s * (1 - n / 4)) : "now"));
  return [
    el("div", { class: "map" }, squares),
    el("div", { class: "node axis" }, el("div"), el("div"), el("div", { class: "ticks" }, ticks), el("div")),
    el("div", { class: "rows" }, rows.map((node) => nodeRow(node, now, wanted.last_s))),
    el("footer", null,
      el("p", { class: "dim legend" }, "One colour is one piece of work. ", el("i", { class: "notice" }), " given notice ",
        el("i", { class: "bad" }), " killed, crashed or lost"),
      count > page_size && [
        el("span", { class: "dim" }, `${number(first + 1)}–${number(first + rows.length)} of ${number(count)}`),
        button("page", page - 1, "Previous", { disabled: !page }),
        button("page", page + 1, "Next", { disabled: first + rows.length >= count }),
      ]),
  ];
}

function nodeRow(node, now, last_s) {
  const isEmptied = ["drained", "left", "lost"].includes(node.state);
  return el("div", { class: "node", "data-node": node.name },
    el("div", null, link("why", node.name), " ", badge(node.state), dim(node.note), dim(node.labels)),
    el("div", null, node.use.map(meter)),
    timeline(node, now, last_s),
    el("div", { class: "actions" },
      node.state === "alive" ? button("cordon", node.name, "Cordon") : button("uncordon", node.name, "Uncordon"),
      !isEmptied && button("drain", node.name, "Drain…")));
}

function timeline({ spans, omitted }, now, last_s) {
  // Each lease takes the first track that is free by then.
  const tracks = [];
  const placed = spans.toSorted((a, b) => a.granted_at - b.granted_at).map((span) => {
    const free = tracks.findIndex((until) => until <= span.granted_at + 0.02);
    const track = free < 0 ? tracks.length : free;
    tracks[track] = span.outcome ? span.ended_at : Infinity;
    return [span, track];
  });
  const count = Math.max(3, tracks.length);
  const bars = placed.map(([span, track]) => {
    const from = Math.max(span.granted_at, now - last_s);
    const length = span.ended_at - from;
    if (!hues.has(span.work)) hues.set(span.work, HUES[hues.size % HUES.length]);
    const ending = span.outcome ? span.outcome.replaceAll("_", " ") : span.revoked_at ? "revoking" : "running";
    return el("div", {
      class: `span${BAD_ENDS.includes(span.outcome) ? " bad" : ""}${span.outcome === "requeued" ? " notice" : ""}`,
      title: `${span.work}\n${span.id}: ${span.text}\n${(span.ended_at - span.granted_at).toFixed(1)} s, ${ending}`,
      "data-action": !span.outcome && "why", "data-name": span.id,
      style: `right: ${percent((now - span.ended_at) / last_s)}; width: ${percent(length / last_s)};`
        + `top: ${percent(track / count)}; height: ${percent(0.92 / count)}; --hue: ${hues.get(span.work)}`,
    },
    span.revoked_at && el("i", { class: "notice", style: `width: ${percent((span.ended_at - span.revoked_at) / length)}` }),
    count <= 6 && length > last_s / 25 && el("span", null, span.work));
  });
  if (hues.size > 5000) hues.clear();
  const style = `height: ${Math.min(6, count) * 18}px`;
  return el("div", null, el("div", { class: "timeline", style }, bars), omitted > 0 && dim(`${number(omitted)} earlier leases are not drawn.`));
}
