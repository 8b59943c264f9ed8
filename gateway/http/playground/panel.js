// What every tab does alike: offer models, run one request at a time, stop it, say how it ended.

export class Panel {
  #fields;
  #output;
  #error;
  #summary;
  #task;
  #running = null;

  /**
   * `createTask` gets `{ fields, output, clear }`, and returns what is the tab's own:
   * `models(listing)`, the options to offer; `request()`, the `{ path, body }` that the form
   * describes; and `run(request, signal)`, which draws the reply and resolves to notes on it.
   * `changed` is called when a run has ended, which may have changed the next request.
   */
  constructor(section, createTask, changed) {
    const form = section.querySelector("form");
    this.#fields = form.elements;
    this.#output = section.querySelector(".output");
    this.#error = section.querySelector(".error");
    this.#summary = section.querySelector(".summary");
    this.#task = createTask({
      fields: this.#fields,
      output: this.#output,
      clear: () => this.#clear(),
    });

    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) return;
      const controller = new AbortController();
      const ended = this.#run(controller.signal).finally(() => {
        this.#running = null;
        changed();
      });
      this.#running = { controller, ended };
    });
    form.addEventListener("keydown", (event) => {
      const isShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
      if (!isShortcut || event.defaultPrevented) return;
      event.preventDefault();
      form.requestSubmit();
    });
    this.#fields.stop.addEventListener("click", () => this.#stop());
  }

  offer(listing) {
    const select = this.#fields.model;
    const chosen = select.value;
    const options = this.#task.models(listing);
    for (const option of options) option.selected = option.value === chosen;
    select.replaceChildren(...(options.length ? options : [new Option("None on this server", "")]));
  }

  /** Throws if the form doesn't describe one. */
  request() {
    const { path, body } = this.#task.request();
    return { path, body: { model: this.#fields.model.value || undefined, ...body } };
  }

  async #run(signal) {
    const started = performance.now();
    this.#report("Running…");
    this.#showBusy(true);
    // On a phone, the reply is under the form.
    this.#output.parentElement.scrollIntoView({ block: "nearest" });
    try {
      const notes = await this.#task.run(this.#requestOrClear(), signal);
      const seconds = (performance.now() - started) / 1000;
      this.#report([...notes, `${seconds.toFixed(2)} s`].filter(Boolean).join(" · "));
    } catch (error) {
      if (signal.aborted) this.#report("Stopped");
      else this.#report("", error.message);
    }
    this.#showBusy(false);
  }

  /** An earlier reply would look like the answer to a form that was never sent. */
  #requestOrClear() {
    try {
      return this.request();
    } catch (error) {
      this.#output.replaceChildren();
      throw error;
    }
  }

  async #stop() {
    this.#running?.controller.abort();
    await this.#running?.ended;
  }

  async #clear() {
    await this.#stop();
    this.#output.replaceChildren();
    this.#report("");
  }

  #report(summary, error = "") {
    this.#summary.textContent = summary;
    this.#error.textContent = error;
  }

  #showBusy(isBusy) {
    const { run, stop } = this.#fields;
    // A button that is hidden or really disabled would lose the keyboard's place.
    if (document.activeElement === stop) run.focus();
    run.setAttribute("aria-disabled", isBusy);
    stop.hidden = !isBusy;
    this.#output.setAttribute("aria-busy", isBusy);
  }
}
