import { Answer } from "./answer.js";
import { fitsContext } from "./api.js";
import { Attachments, thumbnail } from "./attachments.js";
import { apiKey, readControls } from "./controls.js";
import { button, element } from "./dom.js";
import { CHAT_EXAMPLES } from "./examples.js";
import { Runner } from "./runner.js";
import { keep, loadImage } from "./storage.js";

const MOST_EARLIER_CHATS = 20;

async function asMessage({ text, images }) {
  const urls = (await Promise.all(images.map(loadImage))).filter(Boolean);
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

/** A question that got no answer is left out. */
async function asMessages(turns, question) {
  const messages = [];
  for (const turn of turns.filter(({ answer }) => answer.canvas.text)) {
    messages.push(await asMessage(turn.question));
    messages.push({ role: "assistant", content: turn.answer.canvas.text });
  }
  return [...messages, await asMessage(question)];
}

export function setUpChat(panel) {
  const runner = new Runner(panel, send);
  const { message } = runner.fields;
  const attachments = new Attachments(panel);
  const [back, clear] = panel.querySelectorAll(".chats button");
  const sheet = panel.querySelector(".turns");
  let turns = []; // each has a `question` and an `answer`
  let example = null; // it is sent in place of what is typed, which stays
  const saved = keep("chat", () => ({ turns, earlier, typed: message.value }));
  const earlier = saved?.earlier ?? []; // the chats that a new one replaced, the latest last

  async function send() {
    const question = { text: example ?? message.value, images: example ? [] : attachments.ids };
    if (!question.text.trim() && !question.images.length) return;
    if (!example) [message.value, attachments.ids] = ["", []];
    const [chat, past, answer] = [turns, [...turns], new Answer({ isProse: true })];
    add({ question, answer });
    const body = asMessages(past, question).then((messages) => ({ messages }));
    await runner.run("v1/chat/completions", body, answer, question.images.length);
    if (chat !== turns) return; // another chat was opened meanwhile
    if (!answer.canvas.text) giveBack(question);
    if (answer.hasFilledContext && past.some((turn) => turn.answer.canvas.text)) {
      const alone = { model: readControls().model, messages: [await asMessage(question)] };
      const helps = await fitsContext(alone, apiKey());
      answer.note(helps ? "This chat is too long to go on." : "This message alone is too long.");
      if (helps) answer.footer.append(button("Start a new chat", startOver));
    }
  }

  function giveBack({ text, images }) {
    if (!message.value && !attachments.ids.length) [message.value, attachments.ids] = [text, images];
  }

  function add(turn) {
    const { text, images } = turn.question;
    turns.push(turn);
    sheet.append(element("div", "question", ...images.map(thumbnail), text), turn.answer.element);
    describeChats();
  }

  function show(savedTurns) {
    runner.stop();
    runner.meter.reset();
    turns = [];
    sheet.replaceChildren();
    for (const { question, answer } of savedTurns) add({ question, answer: Answer.from(answer) });
    if (turns.length) runner.follow(turns.at(-1).answer);
    describeChats();
  }

  function describeChats() {
    clear.hidden = !turns.length;
    back.hidden = !earlier.length;
    back.textContent = turns.length ? "Previous chat" : "Undo new chat";
  }

  const snapshot = () => JSON.parse(JSON.stringify(turns));

  function startOver() {
    earlier.push(snapshot());
    earlier.splice(0, earlier.length - MOST_EARLIER_CHATS);
    show([]);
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
  back.addEventListener("click", () => {
    if (turns.length) earlier.unshift(snapshot()); // so that the chats come round in turn
    show(earlier.pop());
    message.focus();
  });
  runner.offerExamples(Object.fromEntries(CHAT_EXAMPLES.map((text) => [text, text])), (text) => {
    example = text;
    runner.form.requestSubmit();
    example = null;
    if (turns.length) panel.querySelector(".scroller").focus(); // the example's button is gone
  });

  message.value = saved?.typed ?? "";
  show(saved?.turns ?? []);
  const last = saved?.turns.at(-1);
  if (last?.answer.isBusy && !last.answer.text) giveBack(last.question);
}
