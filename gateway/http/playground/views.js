// The parts of a result.

import { element } from "./dom.js";

/** A row for each `{ label, value }`, with the value from 0 to 1. The highest stands out. */
export function bars(rows, format = percent) {
  const highest = Math.max(...rows.map(({ value }) => value));
  const items = rows.map(({ label, value }) => {
    const fill = element("span", "fill");
    fill.style.width = `${100 * value}%`;
    return element(
      "li",
      value === highest ? "best" : "",
      element("span", "label", label),
      element("span", "value", format(value)),
      element("span", "track", fill),
    );
  });
  return element("ol", "bars", ...items);
}

export function percent(share) {
  return `${(100 * share).toFixed(1)}%`;
}

/** It stays hidden until it has text, since most models don't think. */
export function thought(text = "") {
  const view = element(
    "details",
    "thought",
    element("summary", "", "Thought"),
    element("p", "", text),
  );
  view.open = true;
  view.hidden = !text;
  return view;
}

/** What the line under a chat reply says. */
export function usageNotes(usage, finishReason) {
  const thinking = usage?.completion_tokens_details?.reasoning_tokens;
  return [
    finishReason === "length" && "Cut short by the token limit",
    usage && `${usage.prompt_tokens} tokens in, ${usage.completion_tokens} out`,
    thinking && `${thinking} of them thought`,
  ];
}
