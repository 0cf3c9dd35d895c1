import { Answer } from "./answer.js";
import { setUpControls, uncoverPage } from "./controls.js";
import { button, element } from "./dom.js";
import { CHAT_EXAMPLES, INFILL_EXAMPLES, JSON_EXAMPLES } from "./examples.js";
import { Runner } from "./runner.js";

/** The address's fragment names the open tab, so that it can be linked to. */
function setUpTabs(list) {
  const tabs = [...list.children];
  const nameOf = (tab) => tab.getAttribute("aria-controls");

  function show() {
    const open = tabs.find((tab) => `#${nameOf(tab)}` === location.hash) ?? tabs[0];
    for (const tab of tabs) {
      tab.setAttribute("aria-selected", tab === open);
      tab.tabIndex = tab === open ? 0 : -1;
      document.getElementById(nameOf(tab)).hidden = tab !== open;
    }
    uncoverPage();
    dispatchEvent(new Event("tabchange"));
  }

  function choose(tab) {
    history.replaceState(null, "", `#${nameOf(tab)}`);
    show();
    tab.focus();
  }

  for (const [index, tab] of tabs.entries()) {
    const moves = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 };
    tab.addEventListener("click", () => choose(tab));
    tab.addEventListener("keydown", ({ key }) => {
      if (key in moves) choose(tabs.at(moves[key] % tabs.length));
    });
  }
  addEventListener("hashchange", show);
  show();
}

function setUpChat(panel) {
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

function setUpInfill(panel) {
  const runner = new Runner(panel, fill);
  const { prefix, suffix } = runner.fields;

  function fill() {
    const answer = new Answer(prefix.value, suffix.value);
    panel.querySelector(".result").replaceChildren(answer.element);
    runner.run("v1/fim/completions", { prompt: prefix.value, suffix: suffix.value }, answer);
  }

  runner.fillFromExamples(INFILL_EXAMPLES);
}

function setUpJson(panel) {
  const runner = new Runner(panel, generate);
  const { prompt, schema } = runner.fields;

  function generate() {
    const answer = new Answer();
    panel.querySelector(".result").replaceChildren(answer.element);
    let parsed;
    try {
      parsed = JSON.parse(schema.value);
    } catch (error) {
      answer.fail({ message: `The schema is not valid JSON: ${error.message}` });
      answer.end();
      runner.meter.reset();
      runner.follow(answer);
      return;
    }
    const body = {
      messages: [{ role: "user", content: prompt.value }],
      response_format: { type: "json_schema", json_schema: { name: "answer", schema: parsed } },
    };
    runner.run("v1/chat/completions", body, answer);
  }

  runner.fillFromExamples(JSON_EXAMPLES);
}

setUpTabs(document.querySelector("[role=tablist]"));
setUpChat(document.getElementById("chat"));
setUpInfill(document.getElementById("infill"));
setUpJson(document.getElementById("json"));
setUpControls();
