import { Canvas } from "./canvas.js";
import { element } from "./dom.js";

/** One reply: its reasoning, its canvas between any given text, and how it ended. */
export class Answer {
  canvas = new Canvas();
  #reasoning = null;

  constructor(prefix = "", suffix = "") {
    const given = (text) => (text ? [element("span", "given", text)] : []);
    const page = element("div", "page", ...given(prefix), this.canvas.element, ...given(suffix));
    this.element = element("div", "answer", page);
    this.element.setAttribute("aria-busy", true);
  }

  take({ choices: [choice], diffusion_meta: meta, warning }) {
    if (choice?.delta?.reasoning_content) this.#think(choice.delta.reasoning_content);
    if (meta) this.canvas.show(choice.delta?.content ?? choice.text ?? "", meta);
    if (warning) this.note(warning);
    if (choice?.finish_reason === "length") this.note("Cut off at the token limit.");
    else if (choice?.finish_reason && !this.canvas.text) this.note("The model wrote nothing.");
  }

  note(text) {
    this.element.append(element("p", "note", text));
  }

  fail(message) {
    const error = element("p", "error", message);
    error.setAttribute("role", "alert");
    this.element.append(error);
  }

  end() {
    this.canvas.dropUnsettled();
    this.element.setAttribute("aria-busy", false);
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
