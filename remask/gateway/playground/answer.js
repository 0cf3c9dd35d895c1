import { isTooLong, renderMarkdown } from "./api.js";
import { Canvas } from "./canvas.js";
import { apiKey } from "./controls.js";
import { button, element } from "./dom.js";

const MARGIN = 30; // pixels below the place that is kept in view
const COPIED_MS = 2000;
const SILENT = "The server has sent nothing for a while. It may be busy, or it may have hung.";

/** One reply: its reasoning, its canvas between any given text, and how it ended. */
export class Answer {
  canvas = new Canvas();
  footer = element("div", "footer");
  hasFilledContext = false;
  #options;
  #page;
  #suffix;
  #reasoning = null;
  #html = null;
  #silence = element("p", "error", SILENT);

  /** Once it has ended, an answer that `isProse` is shown as Markdown. */
  constructor(options = {}) {
    const given = (text) => (text ? [element("span", "given", text)] : []);
    this.#options = options;
    this.#suffix = given(options.suffix);
    this.#page = element("div", "page", ...given(options.prefix), this.canvas.element, ...this.#suffix);
    this.#silence.setAttribute("role", "status");
    this.element = element("div", "answer", this.#page, this.footer);
    this.element.setAttribute("aria-busy", true);
  }

  /** From what `toJSON` gave. */
  static from({ options, text, runs, reasoning, html, notes, isBusy }) {
    const answer = new Answer(options);
    if (reasoning) answer.#think(reasoning);
    for (const [end, passes] of runs) answer.canvas.show(text.slice(0, end), { passes, unsettled: [] });
    for (const [kind, note] of notes) answer.footer.append(element("p", kind, note));
    if (isBusy) answer.note("Stopped, because the chat or the page was left.");
    answer.#html = html;
    answer.end();
    return answer;
  }

  toJSON() {
    const notes = [...this.footer.querySelectorAll("p")].filter((note) => note !== this.#silence);
    return {
      options: this.#options,
      text: this.canvas.text,
      runs: this.canvas.runs,
      reasoning: this.#reasoning?.textContent,
      html: this.#html,
      notes: notes.map((note) => [note.className, note.textContent]),
      isBusy: this.element.getAttribute("aria-busy") === "true",
    };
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

  set isSilent(isSilent) {
    if (isSilent) this.footer.append(this.#silence);
    else this.#silence.remove();
  }

  note(text) {
    this.footer.append(element("p", "note", text));
  }

  fail({ message, code }) {
    this.hasFilledContext = isTooLong(code);
    const error = element("p", "error", message);
    error.setAttribute("role", "alert");
    this.footer.append(error);
  }

  end() {
    this.isSilent = false;
    this.canvas.dropUnsettled();
    if (this.canvas.text) this.footer.append(copyButton("Copy", this.canvas.text));
    if (this.canvas.text && this.#options.isProse) this.#showMarkdown();
    this.element.setAttribute("aria-busy", false);
  }

  /** If the server can't render it, the plain text stays. */
  async #showMarkdown() {
    this.#html ??= await renderMarkdown(this.canvas.text, apiKey());
    if (!this.#html) return;
    const prose = element("div", "markdown");
    prose.innerHTML = this.#html; // the renderer has escaped all of the answer's own HTML
    for (const link of prose.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
    for (const code of prose.querySelectorAll("pre")) {
      const block = element("div", "code", copyButton("Copy code", code.textContent));
      code.replaceWith(block);
      block.append(code);
    }
    const toggle = Object.assign(element("input"), { type: "checkbox" });
    const show = () => ([prose.hidden, this.#page.hidden] = [toggle.checked, !toggle.checked]);
    toggle.addEventListener("change", show);
    this.#page.after(prose);
    this.footer.append(element("label", "", toggle, "Show passes"));
    show();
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

function copyButton(label, text) {
  return button(label, async ({ target }) => {
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      // A page that comes over plain HTTP from another machine has no `clipboard`.
      const write = (event) => {
        event.clipboardData.setData("text/plain", text);
        event.preventDefault();
      };
      document.addEventListener("copy", write, { once: true });
      if (!document.execCommand("copy")) return document.removeEventListener("copy", write);
    }
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = label), COPIED_MS);
  });
}
