// A conversation of several turns.

import { element } from "./dom.js";
import { NO_CAP, budgetSlider, number } from "./fields.js";
import { ofKind } from "./models.js";
import { STREAMED, StreamedReply } from "./reply.js";

export function chat({ fields, output, clear }) {
  const budget = budgetSlider(fields.budget, NO_CAP);
  let history = [];
  let failedViews = [];

  fields.message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    fields.message.form.requestSubmit();
  });
  fields.restart.addEventListener("click", async () => {
    await clear();
    history = [];
    fields.message.focus();
  });

  /** With nothing typed, the current request is the one that got the last reply. */
  function turns() {
    const content = fields.message.value;
    if (content || !history.length) return [...history, { role: "user", content }];
    return history.slice(0, history.findLastIndex(({ role }) => role === "user") + 1);
  }

  function request() {
    const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
    const body = {
      messages: [...system, ...turns()],
      temperature: number(fields.temperature),
      max_tokens: number(fields.maxTokens),
      reasoning_budget: budget(),
      ...STREAMED,
    };
    return { path: "/chat/completions", body };
  }

  async function run(sent, signal) {
    const message = sent.body.messages.at(-1);
    const question = element("p", "turn user", message.content);
    const reply = new StreamedReply();
    for (const view of failedViews) view.remove();
    output.append(question, reply.view);
    output.scrollTop = output.scrollHeight;
    history.push(message);
    fields.message.value = "";
    try {
      const notes = await reply.stream(sent, signal);
      history.push({ role: "assistant", content: reply.text });
      return notes;
    } catch (error) {
      // What was stopped stays in the conversation. What failed is taken back, to be sent again.
      if (signal.aborted && reply.text) history.push({ role: "assistant", content: reply.text });
      else takeBack(question, reply);
      throw error;
    }
  }

  function takeBack(question, reply) {
    const { content } = history.pop();
    fields.message.value ||= content;
    failedViews = [question, reply.view];
    for (const view of failedViews) view.classList.add("failed");
    if (reply.isEmpty) reply.view.remove();
  }

  return { models: ofKind("language model", "relay"), request, run };
}
