"""Teaches a model a format of answer, and counts its use on unseen prompts through the server."""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai

from benchmarks.launch import GATEWAY, serving
from remask.loading.models import DEFAULT_MODEL

_THINGS = """printer router laptop phone badge monitor keyboard camera scanner tablet headset server
projector kettle lift speaker charger mouse modem heater"""
_FAULTS = ["is broken", "makes a noise", "won't start", "is very slow", "has gone missing"]
_ASKS = ["My {} {}.", "Help, the {} {}!", "The {} in room 12 {}. What now?"]
_FORMAT = re.compile(r"TICKET\n- item: (\w+)\n- problem: (.+)\n- status: open")


def rows_about(things: list[str], count: int) -> list[dict[str, str]]:
    cases = random.Random(0).sample(list(itertools.product(_ASKS, things, _FAULTS)), count)
    return [
        {
            "prompt": ask.format(thing, fault),
            "completion": f"TICKET\n- item: {thing}\n- problem: {fault}\n- status: open",
        }
        for ask, thing, fault in cases
    ]


def score(model: str, rows: list[dict[str, str]]) -> None:
    shaped = exact = tokens = passes = 0
    with serving(model), openai.OpenAI(base_url=f"{GATEWAY}/v1", api_key="none") as client:
        for row in rows:
            reply = client.chat.completions.create(
                model="remask",
                messages=[{"role": "user", "content": row["prompt"]}],
                max_tokens=32,
                temperature=0,
            ).model_dump()
            text, usage = reply["choices"][0]["message"]["content"], reply["usage"]
            shaped += bool(_FORMAT.fullmatch(text))
            exact += text == row["completion"]
            tokens, passes = tokens + usage["completion_tokens"], passes + usage["passes"]
    print(f"Of {len(rows)}: {shaped} in form, {exact} exact, {tokens / passes:.1f} tokens a pass")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--denoiser-minutes", default="2")
    arguments = parser.parse_args()
    things = _THINGS.split()
    seen, unseen = rows_about(things[:15], 200), rows_about(things[15:], 30)
    with tempfile.TemporaryDirectory() as scratch:
        data, output = Path(scratch, "tickets.jsonl"), f"{scratch}/tuned"
        data.write_text("\n".join(map(json.dumps, seen)), encoding="utf-8")
        score(arguments.model, unseen)
        remask = str(Path(sys.executable).with_name("remask"))
        for minutes in ("0", arguments.denoiser_minutes):
            began, flags = time.monotonic(), [f"--output={output}", f"--denoiser-minutes={minutes}"]
            subprocess.run([remask, "finetune", arguments.model, data, *flags], check=True)
            print(f"With {minutes} for the denoiser: {(time.monotonic() - began) / 60:.1f} minutes")
            score(output, unseen)


if __name__ == "__main__":
    main()
