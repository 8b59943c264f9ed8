// Puts the page together.

import { fetchJson } from "./api.js";
import { chat } from "./chat.js";
import { choice } from "./choice.js";
import { showCode } from "./code.js";
import { decide } from "./decide.js";
import { fromTemplate } from "./dom.js";
import { json } from "./json.js";
import { Panel } from "./panel.js";
import { rerank } from "./rerank.js";
import { Tabs } from "./tabs.js";

for (const place of document.querySelectorAll("[data-template]")) {
  place.replaceWith(fromTemplate(place.dataset.template));
}

const panels = {};
for (const [id, createTask] of Object.entries({ chat, choice, json, decide, rerank })) {
  panels[id] = new Panel(document.getElementById(id), createTask, refreshCode);
}
const tabs = new Tabs(document.querySelector("[role=tablist]"), refreshCode);
const access = document.getElementById("access");
const serverError = document.getElementById("server-error");
let listingCall;

function refreshCode() {
  showCode(panels[tabs.current]);
}

async function listModels() {
  // A slow answer to an earlier key must not replace this one's.
  listingCall?.abort();
  const { signal } = (listingCall = new AbortController());
  try {
    const listing = await fetchJson({ path: "/models" }, signal);
    for (const panel of Object.values(panels)) panel.offer(listing);
    serverError.textContent = "";
    refreshCode();
  } catch (error) {
    if (!signal.aborted) serverError.textContent = error.message;
  }
}

document.addEventListener("input", refreshCode);
// Buttons add and remove questions, and a new chat ends by moving the focus.
document.addEventListener("click", refreshCode);
document.addEventListener("focusin", refreshCode);
// The server may have come back since the models were last asked for.
document.addEventListener("submit", (event) => {
  event.preventDefault();
  if (serverError.textContent) listModels();
});
access.addEventListener("change", listModels);

tabs.openLinked();
listModels();
