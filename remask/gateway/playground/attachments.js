import { readsImages } from "./controls.js";
import { button, element } from "./dom.js";
import { keep, loadImage, storeImage } from "./storage.js";

const MOST_MB = 20;

export function thumbnail(id) {
  const image = element("img");
  image.alt = "An attached image";
  loadImage(id).then((url) => url && (image.src = url));
  return image;
}

/** The images that go with the next message. They are chosen, pasted or dropped. */
export class Attachments {
  #ids = [];
  #list;
  #message;
  #picker;
  #problem;

  constructor(panel) {
    const { attach, message } = panel.querySelector("form").elements;
    this.#list = panel.querySelector(".attachments");
    this.#message = message;
    this.#picker = panel.querySelector("[type=file]");
    this.#problem = element("p", "error");
    this.#problem.setAttribute("role", "alert");
    this.ids = keep("attachments", () => this.#ids) ?? [];

    attach.addEventListener("click", () => this.#picker.click());
    this.#picker.addEventListener("change", () => {
      this.#add([...this.#picker.files]);
      this.#picker.value = "";
    });
    document.addEventListener("paste", ({ clipboardData: pasted }) => {
      // A spreadsheet's cells come as both text and a picture.
      if (!panel.hidden && pasted.files.length && !pasted.getData("text/plain")) this.#add([...pasted.files]);
    });
    for (const type of ["dragover", "drop"]) {
      panel.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault(); // or the browser would leave the page for the file
        if (type === "drop") this.#add([...event.dataTransfer.files]);
      });
    }
    addEventListener("modelchange", () => {
      attach.disabled = !readsImages();
      attach.title = attach.disabled ? "This model reads text only" : "Attach an image, or paste one";
    });
  }

  get ids() {
    return this.#ids;
  }

  set ids(ids) {
    this.#ids = ids;
    const items = ids.map((id) => {
      const remove = button("×", () => {
        this.ids = this.#ids.filter((other) => other !== id);
        this.#message.focus();
      });
      remove.setAttribute("aria-label", "Remove the image");
      return element("span", "", thumbnail(id), remove);
    });
    this.#list.replaceChildren(...items);
  }

  async #add(files) {
    const problems = [];
    this.#message.focus();
    for (const file of files) {
      const problem = this.#whyNot(file);
      const url = problem ? null : await asDataUrl(file);
      if (!url) problems.push(problem ?? `${file.name} is damaged, or is not an image.`);
      else {
        const id = await storeImage(url);
        this.ids = [...this.#ids, id];
      }
    }
    this.#problem.textContent = [...new Set(problems)].join(" ");
    if (problems.length) this.#list.prepend(this.#problem);
  }

  #whyNot({ name, type, size }) {
    if (!readsImages()) return "This model reads text only.";
    if (!this.#picker.accept.split(",").includes(type)) return `${name} is not a PNG, JPEG, WebP or GIF.`;
    return size > MOST_MB * 2 ** 20 ? `${name} has more than ${MOST_MB} MB.` : null;
  }
}

/** Gives null if the browser can't show the file. */
function asDataUrl(file) {
  const [reader, image] = [new FileReader(), new Image()];
  reader.readAsDataURL(file);
  return new Promise((resolve) => {
    reader.onload = () => (image.src = reader.result);
    image.onload = () => resolve(reader.result);
    reader.onerror = image.onerror = () => resolve(null);
  });
}
