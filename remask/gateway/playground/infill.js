import { Answer } from "./answer.js";
import { INFILL_EXAMPLES } from "./examples.js";
import { Runner } from "./runner.js";

export function setUpInfill(panel) {
  const runner = new Runner(panel, fill);
  const { prefix, suffix } = runner.fields;

  function fill() {
    const answer = new Answer(prefix.value, suffix.value);
    panel.querySelector(".result").replaceChildren(answer.element);
    runner.run("v1/fim/completions", { prompt: prefix.value, suffix: suffix.value }, answer);
  }

  runner.fillFromExamples(INFILL_EXAMPLES);
}
