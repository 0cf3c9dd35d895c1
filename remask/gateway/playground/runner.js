import { diffuse } from "./api.js";
import { apiKey, askForKey, checkControls, readControls, retryModels } from "./controls.js";
import { element, followEnd } from "./dom.js";
import { Meter } from "./meter.js";

/** What the tabs share: one request at a time, with its buttons, keys and meter. */
export class Runner {
  #work = null;
  #follow;

  constructor(panel, onSubmit) {
    this.panel = panel;
    this.form = panel.querySelector("form");
    this.fields = this.form.elements;
    this.meter = new Meter(panel);
    this.form.before(this.meter.element);
    this.#follow = followEnd(panel.querySelector(".scroller"));

    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#work && checkControls()) onSubmit();
    });
    this.fields.stop.addEventListener("click", () => this.stop());
    addEventListener("keydown", (event) => {
      if (panel.hidden || event.isComposing) return;
      if (event.key === "Escape") this.stop();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
        event.preventDefault();
        this.form.requestSubmit();
      }
    });
  }

  offerExamples(examples, onPick) {
    for (const [label, example] of Object.entries(examples)) {
      const button = element("button", "", label);
      button.type = "button";
      button.addEventListener("click", () => onPick(example));
      this.panel.querySelector(".examples").append(button);
    }
  }

  stop() {
    this.#work?.abort();
  }

  /** Streams into the answer, where any failure is shown too. */
  async run(path, body, answer) {
    const work = new AbortController();
    this.#setWork(work);
    this.meter.reset(answer.canvas);
    this.#follow();
    try {
      const whole = { ...readControls(), ...body };
      for await (const chunk of diffuse(path, whole, apiKey(), work.signal)) {
        work.signal.throwIfAborted();
        answer.take(chunk);
        this.meter.take(chunk);
      }
      retryModels();
    } catch (error) {
      if (work.signal.aborted) answer.note("Stopped.");
      else answer.fail(error.message);
      if (error.status === 401) askForKey();
      work.abort();
    } finally {
      answer.end();
      this.#setWork(null);
    }
  }

  #setWork(work) {
    const { run, stop } = this.fields;
    const [shown, hidden] = work ? [stop, run] : [run, stop];
    const hadFocus = document.activeElement === hidden;
    this.#work = work;
    shown.hidden = false;
    hidden.hidden = true;
    if (hadFocus) shown.focus();
  }
}
