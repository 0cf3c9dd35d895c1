import { Canvas } from "./canvas.js";
import { button, element } from "./dom.js";

const MARGIN = 30; // pixels below the place that is kept in view
const COPIED_MS = 2000;

/** One reply: its reasoning, its canvas between any given text, and how it ended. */
export class Answer {
  canvas = new Canvas();
  footer = element("div", "footer");
  hasFilledContext = false;
  #reasoning = null;
  #suffix;

  constructor(prefix = "", suffix = "") {
    const given = (text) => (text ? [element("span", "given", text)] : []);
    this.#suffix = given(suffix);
    const page = element("div", "page", ...given(prefix), this.canvas.element, ...this.#suffix);
    this.element = element("div", "answer", page, this.footer);
    this.element.setAttribute("aria-busy", true);
  }

  /** Where the new text ends in the window, with room for the footer. */
  bottom() {
    if (!this.#suffix.length) return this.element.getBoundingClientRect().bottom + MARGIN;
    const [firstLine] = this.#suffix[0].getClientRects();
    return (firstLine?.bottom ?? 0) + this.footer.offsetHeight + 2 * MARGIN;
  }

  take({ choices: [choice], diffusion_meta: meta, warning }) {
    if (choice?.delta?.reasoning_content) this.#think(choice.delta.reasoning_content);
    if (meta) this.canvas.show(choice.delta?.content ?? choice.text ?? "", meta);
    if (warning) this.note(warning);
    if (choice?.finish_reason === "length") {
      this.note("Cut off at the token limit.");
      this.hasFilledContext = /max_tokens was lowered/.test(warning);
    } else if (choice?.finish_reason && !this.canvas.text) this.note("The model wrote nothing.");
  }

  note(text) {
    this.footer.append(element("p", "note", text));
  }

  fail({ message, code }) {
    this.hasFilledContext = code === "context_length_exceeded";
    const error = element("p", "error", message);
    error.setAttribute("role", "alert");
    this.footer.append(error);
  }

  end() {
    this.canvas.dropUnsettled();
    if (this.canvas.text) this.footer.append(button("Copy", ({ target }) => this.#copy(target)));
    this.element.setAttribute("aria-busy", false);
  }

  async #copy(target) {
    try {
      await navigator.clipboard.writeText(this.canvas.text);
    } catch {
      // A page that comes over plain HTTP from another machine has no `clipboard`.
      getSelection().selectAllChildren(this.canvas.element);
      if (!document.execCommand("copy")) return;
      getSelection().removeAllRanges();
    }
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), COPIED_MS);
  }

  #think(text) {
    if (!this.#reasoning) {
      this.#reasoning = element("p");
      const box = element("details", "reasoning", element("summary", "", "Reasoning"));
      box.append(this.#reasoning);
      box.open = true;
      this.element.prepend(box);
    }
    this.#reasoning.append(text);
  }
}
