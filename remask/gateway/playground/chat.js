import { Answer } from "./answer.js";
import { button, element } from "./dom.js";
import { CHAT_EXAMPLES } from "./examples.js";
import { Runner } from "./runner.js";

export function setUpChat(panel) {
  const runner = new Runner(panel, send);
  const { message, clear } = runner.fields;
  const turns = panel.querySelector(".turns");
  let history = [];
  let example = null; // it is sent in place of what is typed, which stays

  async function send() {
    const question = { role: "user", content: example ?? message.value };
    if (!question.content.trim()) return;
    const answer = new Answer();
    const past = history;
    if (!example) message.value = "";
    turns.append(element("div", "question", question.content), answer.element);
    await runner.run("v1/chat/completions", { messages: [...past, question] }, answer);
    if (past !== history) return; // a new chat was begun meanwhile
    if (answer.canvas.text) past.push(question, { role: "assistant", content: answer.canvas.text });
    else message.value ||= question.content;
    if (answer.hasFilledContext && past.length) {
      answer.note("This chat fills the model's context.");
      answer.footer.append(button("Start a new chat", startOver));
    }
  }

  function startOver() {
    runner.stop();
    runner.meter.reset();
    history = [];
    turns.replaceChildren();
    message.focus();
  }

  message.addEventListener("keydown", (event) => {
    // Enter also confirms a word in an input method, which Safari tells only by this key code.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    event.preventDefault();
    event.stopPropagation();
    runner.form.requestSubmit();
  });
  clear.addEventListener("click", startOver);
  runner.offerExamples(Object.fromEntries(CHAT_EXAMPLES.map((text) => [text, text])), (text) => {
    example = text;
    runner.form.requestSubmit();
    example = null;
  });
}
