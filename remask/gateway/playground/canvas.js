import { element } from "./dom.js";

const COLOURS = 5;
const DIGIT_WIDTH = 0.6; // of a pass's number, in characters of the text
const characters = new Intl.Segmenter();

export function markWithPass(target, pass) {
  Object.assign(target.dataset, { pass, colour: pass % COLOURS });
  return target;
}

/** A number that is wider than its text would run into the next, so only the tooltip has it. */
function label(ink, number) {
  if (DIGIT_WIDTH * number.length <= ink.textContent.length) ink.dataset.label = number;
}

/** An answer's text: a span for what each pass accepted, and then the draft and the masks. */
export class Canvas {
  element = element("span", "canvas");
  text = "";
  #runs = [];
  #tail = [];

  show(content, { passes, unsettled }) {
    const tailLength = unsettled.reduce((sum, [text]) => sum + text.length, 0);
    this.dropUnsettled();
    this.#accept(content.slice(0, content.length - tailLength), passes);
    this.#tail = unsettled.map(([text, state]) =>
      element("span", state === "mask" ? "mask" : "guess", text),
    );
    this.element.append(...this.#tail);
  }

  /** Where each pass's text ends, and that pass. */
  get runs() {
    return this.#runs.map(({ end, pass }) => [end, pass]);
  }

  dropUnsettled() {
    for (const span of this.#tail.splice(0)) span.remove();
  }

  #accept(text, pass) {
    let kept = 0;
    while (kept < this.text.length && this.text[kept] === text[kept]) kept++;
    // A later pass may add to a character (an accent, a skin tone), which must stay in one span.
    kept = characters.segment(text).containing(kept)?.index ?? kept;
    this.text = text;
    while (this.#runs.at(-1)?.end > kept) {
      const run = this.#runs.pop();
      run.span.remove();
      this.#append(run.start, kept, run.pass);
    }
    this.#append(kept, text.length, pass);
  }

  #append(start, end, pass) {
    if (start >= end) return;
    const span = markWithPass(element("span", "settled"), pass);
    span.title = `Accepted at pass ${pass}`;
    // Line breaks and indents stay uncoloured, so that code keeps its shape.
    const startsLine = /(^|\n)[ \t]*$/.test(this.text.slice(0, start));
    const parts = this.text.slice(start, end).split(startsLine ? /(^\s+|\n\s*)/ : /(\n\s*)/);
    for (const [index, part] of parts.entries()) {
      if (part) span.append(index % 2 ? part : element("span", "ink", part));
    }
    if (span.firstElementChild) label(span.firstElementChild, String(pass));
    this.element.append(span);
    this.#runs.push({ start, end, pass, span });
  }
}
