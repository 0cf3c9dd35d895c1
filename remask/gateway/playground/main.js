import { Answer } from "./answer.js";
import { setUpChat } from "./chat.js";
import { setUpControls, uncoverPage } from "./controls.js";
import { INFILL_EXAMPLES, JSON_EXAMPLES } from "./examples.js";
import { Runner } from "./runner.js";
import { keep } from "./storage.js";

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

/** The place of a tab's one answer. Returns a way to put a new one there. */
function resultOf(panel) {
  let answer = null;
  function show(shown) {
    answer = shown;
    panel.querySelector(".result").replaceChildren(answer.element);
    return answer;
  }
  const saved = keep(`${panel.id} answer`, () => answer);
  if (saved) show(Answer.from(saved));
  return show;
}

function setUpInfill(panel) {
  const runner = new Runner(panel, fill);
  const { prefix, suffix } = runner.fields;
  const show = resultOf(panel);

  function fill() {
    const answer = show(new Answer({ prefix: prefix.value, suffix: suffix.value }));
    runner.run("v1/fim/completions", { prompt: prefix.value, suffix: suffix.value }, answer);
  }

  runner.fillFromExamples(INFILL_EXAMPLES);
}

function readSchema(text) {
  let schema;
  try {
    schema = JSON.parse(text);
  } catch (error) {
    return new Error(`The schema is not valid JSON: ${error.message}`);
  }
  const isObject = typeof schema === "object" && schema && !Array.isArray(schema);
  return isObject ? schema : new Error('The schema must be a JSON object, such as {"type": "string"}.');
}

function setUpJson(panel) {
  const runner = new Runner(panel, generate);
  const { prompt, schema } = runner.fields;
  const show = resultOf(panel);

  function generate() {
    const answer = show(new Answer());
    const parsed = readSchema(schema.value);
    if (parsed instanceof Error) {
      answer.fail(parsed);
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
setUpControls();
setUpChat(document.getElementById("chat"));
setUpInfill(document.getElementById("infill"));
setUpJson(document.getElementById("json"));
