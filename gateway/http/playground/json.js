// A reply that satisfies a JSON Schema.

import { NO_CAP, budgetSlider, number } from "./fields.js";
import { ofKind } from "./models.js";
import { STREAMED, StreamedReply } from "./reply.js";

export function json({ fields, output }) {
  const budget = budgetSlider(fields.budget, NO_CAP);

  function request() {
    const schema = readSchema(fields.schema.value);
    const body = {
      messages: [{ role: "user", content: fields.prompt.value }],
      response_format: { type: "json_schema", json_schema: { name: "reply", schema } },
      temperature: 0,
      max_tokens: number(fields.maxTokens),
      reasoning_budget: budget(),
      ...STREAMED,
    };
    return { path: "/chat/completions", body };
  }

  function run(sent, signal) {
    const reply = new StreamedReply();
    reply.answer.classList.add("source");
    output.replaceChildren(reply.view);
    return reply.stream(sent, signal);
  }

  return { models: ofKind("language model", "relay"), request, run };
}

/** JavaScript rounds large integers, so a schema with one goes as text, which the server takes. */
function readSchema(text) {
  let isExact = true;
  try {
    const schema = JSON.parse(text, (_, value) => {
      if (typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER) isExact = false;
      return value;
    });
    return isExact ? schema : text;
  } catch (cause) {
    throw new Error(`The schema isn't valid JSON: ${cause.message}`, { cause });
  }
}
