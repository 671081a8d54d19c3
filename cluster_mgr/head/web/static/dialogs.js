// The dialogs: why, logs, and a drain with its preview.

import { byId, dim, el, get, inWords, post, show, table } from "./dom.js";

const KEPT_CHARS = 500_000;
const SHOWN_MOVES = 200;
// Counts what the reader has been opened for, so that a late answer for an earlier thing is dropped.
let opened = 0;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function openReader(title, text = "") {
  const turn = ++opened;
  byId("reader-title").textContent = title;
  byId("reader-text").textContent = text;
  byId("reader").showModal();
  return () => turn === opened && byId("reader").open;
}

export async function openWhy(id) {
  const isOpen = openReader(id);
  const text = await get("why", { id }).catch(inWords);
  if (isOpen()) byId("reader-text").textContent = text;
}

export async function openLogs(id) {
  const isOpen = openReader(`Log of ${id}`);
  const [pre, decoder] = [byId("reader-text"), new TextDecoder()];
  let [text, cursor, isCut] = ["", 0, false];
  while (isOpen()) {
    const page = await get("logs", { id, cursor }).catch((error) => ({ trouble: inWords(error) }));
    if (!isOpen()) return;
    if (page.data) {
      const bytes = Uint8Array.from(atob(page.data), (char) => char.charCodeAt(0));
      text += visible(decoder.decode(bytes, { stream: true }));
      isCut ||= text.length > KEPT_CHARS;
      text = text.slice(-KEPT_CHARS);
    }
    cursor = page.cursor ?? cursor;
    const note = page.trouble ?? (text || page.data ? "" : "Nothing has been printed.");
    const whole = `${isCut ? "[`leaselet logs` has the earlier output]\n" : ""}${text}${note && `\n[${note}]`}`.trimStart();
    if (pre.textContent !== whole) {
      const follows = pre.scrollTop + pre.clientHeight >= pre.scrollHeight - 20;
      pre.textContent = whole;
      if (follows) pre.scrollTop = pre.scrollHeight;
    }
    if (!page.data && page.has_ended) return;
    if (!page.data) await pause(1000);
  }
}

// Colour codes are dropped, and any other control character is spelt out.
function visible(text) {
  const plain = text.replace(/\x1b\[[0-9;]*m/g, "").replace(/\r\n?/g, "\n");
  return plain.replace(/[\x00-\x08\x0b-\x1f\x7f]/g, (char) => `\\x${char.charCodeAt(0).toString(16).padStart(2, "0")}`);
}

export async function openDrain(node, onDrained) {
  const [dialog, form, go] = [byId("drain"), byId("drain-form"), byId("drain-go")];
  form.reset();
  byId("drain-title").textContent = `Drain ${node}`;
  byId("drain-error").textContent = "";
  show(byId("drain-moves"), dim("Working out what would move…"));
  form.onsubmit = async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      await post("drain", { node, ...Object.fromEntries(new FormData(form)) });
      dialog.close();
      onDrained();
    } catch (error) {
      byId("drain-error").textContent = inWords(error);
    }
    go.disabled = false;
  };
  const handler = form.onsubmit;
  dialog.showModal();
  const preview = await get("preview", { node }).then(describe, (error) => dim(inWords(error)));
  if (form.onsubmit === handler) show(byId("drain-moves"), preview);
}

function describe(moves) {
  if (!moves.length) return el("p", null, "Nothing runs there.");
  const stranded = moves.filter((move) => !move.to);
  const rows = [...stranded, ...moves.filter((move) => move.to)].slice(0, SHOWN_MOVES).map((move) => [
    move.id, move.user, move.holds, move.to || el("span", { class: "badge draining" }, "nowhere"), move.note,
  ]);
  return [
    el("p", null, `${moves.length - stranded.length} would have room elsewhere, and ${stranded.length} would not.`),
    table(["Lease", "User", "Holds", "Goes to", ""], rows),
  ];
}
