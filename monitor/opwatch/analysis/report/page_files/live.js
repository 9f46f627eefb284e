"use strict";
// Keeps a served page current. Charts and controls stay in place, so they keep what the reader chose.

const POLL_MS = 1000;
const connection = element("connection");
// As the server wrote them, before the reader has opened or closed anything.
const written = new Map([...document.querySelectorAll(".fresh")].map((part) => [part.id, part.outerHTML]));

function renew(part) {
  const old = element(part.id);
  if (written.get(part.id) === part.outerHTML) return;
  written.set(part.id, part.outerHTML);
  if (!old) return;
  const open = new Map([...old.querySelectorAll("details")].map((each) => [each.dataset.key, each.open]));
  for (const each of part.querySelectorAll("details")) each.open = open.get(each.dataset.key) ?? each.open;
  old.replaceWith(part);
}

function patch(html) {
  const template = Object.assign(document.createElement("template"), { innerHTML: html });
  const main = document.querySelector("main"), parts = [...template.content.children];
  const ids = parts.map(({ id }) => id);
  for (const old of [...main.children]) if (!ids.includes(old.id)) old.remove();
  for (const part of template.content.querySelectorAll(".fresh")) renew(part);
  parts.forEach((part, index) => {
    if (!element(part.id)) main.insertBefore(part, main.children[index] ?? null);
  });
}

async function poll() {
  // A chart that is drawn anew would drop the drag that is under way on it.
  if (document.hidden || document.querySelector(".dragcover")) return;
  const answer = await fetch(`data?after=${connection.dataset.version}`).catch(() => null);
  const text = await answer?.text().catch(() => null) ?? null;
  connection.hidden = text !== null && answer.ok;
  connection.textContent = `This page is not being updated: ${text ?? "opwatch serve does not answer"}`;
  if (text === null || answer.status !== 200 || document.querySelector(".dragcover")) return;
  patch(text);
  connection.dataset.version = answer.headers.get("Opwatch-Version");
  await load();
}

const keepCurrent = () => poll().finally(() => setTimeout(keepCurrent, POLL_MS));
loaded.finally(keepCurrent);
