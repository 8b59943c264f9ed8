// One of some options, with the probability of each.

import { fetchJson } from "./api.js";
import { element } from "./dom.js";
import { budgetSlider, lines } from "./fields.js";
import { ofKind } from "./models.js";
import { bars, thought, usageNotes } from "./views.js";

export function choice({ fields, output }) {
  const budget = budgetSlider(fields.budget, 0);

  function request() {
    const body = {
      messages: [{ role: "user", content: fields.prompt.value }],
      guided_choice: lines(fields.options),
      choice_logprobs: true,
      temperature: 0,
      reasoning_budget: budget(),
    };
    return { path: "/chat/completions", body };
  }

  async function run(sent, signal) {
    output.replaceChildren();
    const { choices, usage } = await fetchJson(sent, signal);
    const { message, choice_logprobs: scored, finish_reason: finishReason } = choices[0];
    output.append(
      thought(message.reasoning_content),
      element("p", "answer verdict", message.content),
      bars(scored.map((each) => ({ label: each.choice, value: each.probability }))),
    );
    return usageNotes(usage, finishReason);
  }

  return { models: ofKind("language model"), request, run };
}
