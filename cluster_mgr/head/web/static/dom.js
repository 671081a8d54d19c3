// Builds and updates the page. Strings only ever become text nodes, so no name can become markup.

export const byId = (id) => document.getElementById(id);

export function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value !== undefined && value !== false) setAttribute(element, name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Changes only what differs, so that a refresh leaves a click, the focus and a selection alone.
export function show(parent, ...children) {
  updateChildren(parent, el("div", null, children));
}

function updateChildren(parent, model) {
  const old = [...parent.childNodes];
  const wanted = [...model.childNodes];
  wanted.forEach((node, at) => (old[at] ? update(old[at], node) : parent.append(node)));
  old.slice(wanted.length).forEach((node) => node.remove());
}

function update(node, model) {
  // A button that now means something else is replaced, or a click that is under way would land on it.
  const isAlike = node.nodeName === model.nodeName && (node.nodeName !== "BUTTON" || meaning(node) === meaning(model));
  if (!isAlike) return node.replaceWith(model);
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) setAttribute(node, name, value);
  updateChildren(node, model);
}

const meaning = (button) => `${button.dataset.action} ${button.dataset.name}`;

function setAttribute(element, name, value) {
  // The page's policy bars the attribute, but not the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

export function button(action, name, text, attributes) {
  return el("button", { "data-action": action, "data-name": name, ...attributes }, text);
}

export function table(headings, rows) {
  const cell = (content) => el("td", null, content);
  return el("div", { class: "scrolls" }, el("table", null,
    el("thead", null, el("tr", null, headings.map((text) => el("th", null, text)))),
    el("tbody", null, rows.map((row) => el("tr", null, row.map(cell))))));
}

export const dim = (text) => el("p", { class: "dim" }, text);

export async function get(route, query) {
  return answerOf(await fetch(`api/${route}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(20_000) }));
}

export async function post(route, order) {
  const headers = { "Content-Type": "application/json" };
  return answerOf(await fetch(`api/${route}`, { method: "POST", headers, body: JSON.stringify(order) }));
}

async function answerOf(response) {
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

export const inWords = (error) => (error.name === "Error" ? error.message : "The head is not answering.");
