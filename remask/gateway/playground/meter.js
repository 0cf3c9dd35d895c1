import { markWithPass } from "./canvas.js";
import { element } from "./dom.js";

const LEAST_SCALE = 4;

/** The latest answer's figures, and a bar for the tokens that each pass accepted. */
export class Meter {
  element = document.getElementById("meter").content.firstElementChild.cloneNode(true);
  #bars = this.element.querySelector(".bars");
  #canvas = null;
  #began = 0;
  #tokens = 0;
  #most = LEAST_SCALE;

  constructor(panel) {
    this.element.querySelector("input").addEventListener("change", ({ target }) => {
      panel.classList.toggle("unnumbered", !target.checked);
    });
    this.#bars.addEventListener("pointerover", ({ target }) => this.#light(target.dataset.pass));
    this.#bars.addEventListener("pointerleave", () => this.#light(null));
  }

  reset(canvas = null) {
    this.#light(null);
    this.#canvas = canvas;
    this.#began = performance.now();
    this.#tokens = 0;
    this.#most = LEAST_SCALE;
    this.#bars.replaceChildren();
    this.#write({});
  }

  take(chunk) {
    const { completion_tokens: tokens, passes } = chunk.diffusion_meta ?? chunk.usage ?? {};
    if (!passes) return;
    if (chunk.diffusion_meta) this.#addToBar(passes, tokens - this.#tokens);
    this.#tokens = tokens;
    const speed = (1000 * tokens) / (performance.now() - this.#began);
    this.#write({
      speed: speed.toFixed(speed < 100 ? 1 : 0),
      yield: (tokens / passes).toFixed(2),
      tokens,
      passes,
    });
  }

  #addToBar(pass, more) {
    if (this.#bars.lastChild?.dataset.pass !== String(pass)) {
      this.#bars.append(markWithPass(element("div", "bar"), pass));
    }
    const bar = this.#bars.lastChild;
    const tokens = Number(bar.style.getPropertyValue("--tokens")) + more;
    bar.title = `Pass ${pass} accepted ${tokens} ${tokens === 1 ? "token" : "tokens"}`;
    bar.style.setProperty("--tokens", tokens);
    this.#most = Math.max(this.#most, tokens);
    this.#bars.style.setProperty("--most", this.#most);
  }

  #write(stats) {
    for (const cell of this.element.querySelectorAll("[data-stat]")) {
      cell.textContent = stats[cell.dataset.stat] ?? "";
    }
  }

  #light(pass) {
    for (const span of this.#canvas?.element.querySelectorAll(".settled") ?? []) {
      span.classList.toggle("lit", span.dataset.pass === pass);
    }
  }
}
