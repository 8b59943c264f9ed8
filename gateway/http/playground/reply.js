// A chat reply that is drawn as it streams in, with its thought apart from its answer.

import { fetchChunks } from "./api.js";
import { element } from "./dom.js";
import { thought, usageNotes } from "./views.js";

export const STREAMED = { stream: true, stream_options: { include_usage: true } };

export class StreamedReply {
  #thought = thought();
  answer = element("p", "answer");
  view = element("div", "turn assistant", this.#thought, this.answer);

  get text() {
    return this.answer.textContent;
  }

  get isEmpty() {
    return this.#thought.hidden && !this.text;
  }

  /** Resolves to the notes for the summary line. */
  async stream(request, signal) {
    let usage, finishReason;
    for await (const chunk of fetchChunks(request, signal)) {
      const [choice] = chunk.choices;
      if (choice) this.#add(choice.delta);
      finishReason ??= choice?.finish_reason;
      usage = chunk.usage ?? usage;
    }
    return usageNotes(usage, finishReason);
  }

  #add(delta) {
    const pane = this.view.parentElement;
    // A reader who has scrolled up is left there.
    const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 32;
    if (delta.reasoning_content) {
      this.#thought.hidden = false;
      this.#thought.lastChild.append(delta.reasoning_content);
    }
    const text = delta.content || delta.refusal;
    if (text) this.answer.append(text);
    if (isAtEnd) pane.scrollTop = pane.scrollHeight;
  }
}
