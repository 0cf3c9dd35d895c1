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
