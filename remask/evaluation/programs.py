"""HumanEval and its infilling set: an answer is right if the problem's own tests pass."""

import re

from remask.evaluation.problems import COMPLETIONS, Problem, chat
from remask.evaluation.sandbox import passes
from remask.text.input_files.rows import Row
from remask_client.values import read_text

_STOPS = ["\ndef ", "\nclass ", "\nprint(", "\n#"]  # OpenAI takes at most four
_ASK = "Complete this function. Answer with all of it, in one block of code."


def completion(row: Row) -> Problem:
    """The model continues the prompt, up to the function's end.

    Its last newline is left to the model, which writes that and the indentation as one token.
    """
    whole, tests = _parts(row)
    prompt = whole.rstrip("\n")

    def judge(text: str) -> bool:
        return passes(prompt + re.split(r"\n(?=[^\s#])", f"\n{text}")[0] + tests)

    return Problem(COMPLETIONS, {"prompt": prompt, "max_tokens": 384, "stop": _STOPS}, judge)


def instructed(row: Row) -> Problem:
    """The program is the prompt, for its imports and helpers, and then the answer's code."""
    prompt, tests = _parts(row)

    def judge(text: str) -> bool:
        blocks = re.findall(r"```[^\n]*\n(.*?)(?:```|\Z)", text, re.DOTALL) or [text]
        defines = [f"def {row.value['entry_point']}" in block for block in blocks]
        last = defines.index(True) if any(defines) else 0
        helpers = [block for block in blocks[:last] if re.match(r"\s*(import|from|def) ", block)]
        return passes("\n".join([prompt, *helpers, blocks[last]]) + tests)

    return chat(f"{_ASK}\n\n```python\n{prompt.strip()}\n```", judge, max_tokens=768)


def infill(row: Row) -> Problem:
    """One line is missing, so only the answer's first line counts."""
    (prompt, tests), suffix = _parts(row), read_text("suffix", row.value.get("suffix"))

    def judge(text: str) -> bool:
        line = next((line for line in text.split("\n") if line.strip()), "")
        return passes(f"{prompt}{line}\n{suffix}{tests}")

    return Problem(
        COMPLETIONS, {"prompt": prompt, "suffix": suffix or "\n", "max_tokens": 48}, judge
    )


def _parts(row: Row) -> tuple[str, str]:
    prompt, test, name = (read_text(k, row.value.get(k)) for k in ("prompt", "test", "entry_point"))
    return prompt, f"\n\n{test}\n\ncheck({name})\n"
