// Keeps the page current, and takes its clicks.

import { openDrain, openLogs, openReader, openWhy } from "./dialogs.js";
import { byId, get, inWords, post } from "./dom.js";
import { showOverview } from "./panels.js";

const EVERY_MS = 1000;
const wanted = { search: "", page: 0, last_s: Number(byId("window").value) };
let [timer, asked] = [0, 0];

async function refresh(changes) {
  Object.assign(wanted, changes);
  clearTimeout(timer);
  const turn = ++asked;
  let trouble = "";
  try {
    const overview = await get("overview", Object.entries(wanted).filter(([, value]) => value));
    if (turn === asked) showOverview(overview, wanted);
  } catch (error) {
    trouble = inWords(error);
  }
  if (turn !== asked) return;
  byId("trouble").textContent = trouble;
  document.body.classList.toggle("stale", Boolean(trouble));
  if (!document.hidden) timer = setTimeout(refresh, EVERY_MS);
}

function order(route, node) {
  post(route, { node }).then(() => refresh(), (error) => openReader(`Could not ${route} ${node}`, inWords(error)));
}

const ACTIONS = {
  why: openWhy,
  logs: openLogs,
  drain: (node) => openDrain(node, refresh),
  cordon: (node) => order("cordon", node),
  uncordon: (node) => order("uncordon", node),
  state: (state) => refresh({ state, page: 0 }),
  page: (page) => refresh({ page: Number(page) }),
  find: (name) => refresh({ search: (byId("search").value = name), page: 0 }),
  close: (_, target) => target.closest("dialog").close(),
};

document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-action]");
  if (target) ACTIONS[target.dataset.action](target.dataset.name, target);
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
byId("search").addEventListener("input", (event) => refresh({ search: event.target.value, page: 0 }));
byId("window").addEventListener("change", (event) => refresh({ last_s: Number(event.target.value) }));
refresh();
