"""Tiny checkpoints in the published layouts, with what their authors' code made of them."""

import json
from pathlib import Path

ROOT = Path(__file__).parent / "golden"
GOLDENS = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(ROOT.glob("*/golden.json"))
    if path.with_name("config.json").exists()  # dflash holds a target and a head instead
}
CAUSAL = ["lfm2", "qwen3.5", "qwen3.5-moe", "gemma4", "gemma4-e", "gemma4-moe"]
DENSE = [name for name in GOLDENS if "expert" not in (ROOT / name / "config.json").read_text()]


def request_of(case, **changes):
    request = {"prompt": case["prompt_ids"], "max_tokens": case["max_tokens"]}
    return request | {"strategy": case["strategy"], **case["params"], **changes}


def shortest_cases(family):
    """One for each strategy, for runtimes that are slow on a CPU. `make accept-gpu` runs all."""
    cases = sorted(GOLDENS[family]["cases"], key=lambda c: -len(c["prompt_ids"]) - c["max_tokens"])
    return list({case["strategy"]: case for case in cases}.values())


def expected_of(case):
    return case["output_ids"], case["output_text"], case["finish"]


def result_of(reply):
    return reply.token_ids, reply.text, reply.finish_reason
