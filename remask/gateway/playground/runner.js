import { diffuse } from "./api.js";
import { apiKey, checkControls, loadModels, readControls, uncoverPage } from "./controls.js";
import { button, follower } from "./dom.js";
import { Meter } from "./meter.js";
import { keep } from "./storage.js";

const SILENCE_MS = 10000;
const IMAGE_MS = 50000; // the further silence while each new image is encoded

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
    this.#follow = follower(panel.querySelector(".scroller"));

    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#work || !checkControls()) return;
      uncoverPage();
      onSubmit();
    });
    // These two take each other's place, so a double click's second half lands on the other.
    this.fields.run.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    this.fields.stop.addEventListener("click", (event) => event.detail > 1 || this.stop());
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
      this.panel.querySelector(".examples").append(button(label, () => onPick(example)));
    }
  }

  /**
   * Each example has a text for some fields, by their names. Undo brings back what was typed.
   * If something new has been typed since, that comes round again after all the rest.
   */
  fillFromExamples(examples) {
    const { undo } = this.fields;
    const [first] = Object.values(examples);
    const names = Object.keys(first);
    const read = () => Object.fromEntries(names.map((name) => [name, this.fields[name].value]));
    const isShown = (texts) => names.every((name) => this.fields[name].value === texts[name]);
    const typedNow = () => (Object.values(examples).some(isShown) ? [] : [read()]);
    const saved = keep(this.panel.id, () => ({ shown: read(), typed }));
    const typed = saved?.typed ?? [];
    const write = (texts) => {
      for (const name of names) this.fields[name].value = texts[name];
      undo.hidden = !typed.length;
    };

    this.offerExamples(examples, (example) => {
      typed.push(...typedNow());
      write(example);
    });
    undo.addEventListener("click", () => {
      typed.unshift(...typedNow());
      write(typed.pop());
      this.fields[names[0]].focus();
    });
    write(saved?.shown ?? first);
  }

  /** Keeps the answer's newest text, or its error, in view. */
  follow(answer) {
    this.#follow(() => answer.bottom());
  }

  stop() {
    this.#work?.abort();
  }

  /** Streams into the answer, where any failure is shown too. `body` may be a promise. */
  async run(path, body, answer, newImages = 0) {
    const work = new AbortController();
    this.#setWork(work);
    this.meter.reset(answer.canvas);
    this.follow(answer);
    let silence = null;
    const listen = (patience = SILENCE_MS) => {
      clearTimeout(silence);
      answer.isSilent = false;
      silence = setTimeout(() => (answer.isSilent = true), patience);
    };
    try {
      listen(SILENCE_MS + newImages * IMAGE_MS);
      const whole = { ...readControls(), ...(await body) };
      for await (const chunk of diffuse(path, whole, apiKey(), work.signal)) {
        work.signal.throwIfAborted();
        listen();
        answer.take(chunk);
        this.meter.take(chunk);
      }
    } catch (error) {
      if (work.signal.aborted) answer.note("Stopped.");
      else answer.fail(error);
      if (!work.signal.aborted && (error.isOutage || error.status === 401)) loadModels();
      work.abort();
    } finally {
      clearTimeout(silence);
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
