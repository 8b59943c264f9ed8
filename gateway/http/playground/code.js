// Shows the current request as a program, and copies it.

import { baseUrl, currentKey } from "./api.js";
import * as snippets from "./snippets.js";

const section = document.getElementById("code");
const fields = section.querySelector("form").elements;
const listing = section.querySelector("pre");
const status = section.querySelector("[role=status]");

export function showCode(panel) {
  let text;
  try {
    text = snippets[fields.language.value](baseUrl, panel.request(), Boolean(currentKey()));
    fields.copy.disabled = false;
  } catch (error) {
    text = error.message;
    fields.copy.disabled = true;
  }
  // Writing the same text again would drop the reader's selection.
  if (text === listing.textContent) return;
  listing.textContent = text;
  status.textContent = "";
}

fields.copy.addEventListener("click", async () => {
  try {
    await navigator.clipboard.writeText(listing.textContent);
    status.textContent = "Copied";
  } catch {
    // Browsers offer that clipboard only over HTTPS and on localhost.
    getSelection().selectAllChildren(listing);
    status.textContent = document.execCommand("copy") ? "Copied" : "Selected: now copy it";
  }
});
