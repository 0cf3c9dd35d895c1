import { Answer } from "./answer.js";
import { JSON_EXAMPLES } from "./examples.js";
import { Runner } from "./runner.js";

export function setUpJson(panel) {
  const runner = new Runner(panel, generate);
  const { prompt, schema } = runner.fields;

  function generate() {
    const answer = new Answer();
    panel.querySelector(".result").replaceChildren(answer.element);
    let parsed;
    try {
      parsed = JSON.parse(schema.value);
    } catch (error) {
      answer.fail(`The schema is not valid JSON: ${error.message}`);
      answer.end();
      runner.meter.reset();
      return;
    }
    const body = {
      messages: [{ role: "user", content: prompt.value }],
      response_format: { type: "json_schema", json_schema: { name: "answer", schema: parsed } },
    };
    runner.run("v1/chat/completions", body, answer);
  }

  function load(example) {
    prompt.value = example.prompt;
    schema.value = example.schema;
  }

  runner.offerExamples(JSON_EXAMPLES, load);
  load(Object.values(JSON_EXAMPLES)[0]);
}
