"""The tiny checkpoints of every family give the tokens of their authors' code, in fp32."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from remask import Engine
from remask_client import Reply

GOLDENS = Path(__file__).parents[2] / "tests" / "golden"


def wrong_cases(model: Path, cases: list[dict[str, Any]], **options: Any) -> int:
    """They run at once."""
    with Engine.load(model, precision="fp32", kv_cache_mb=16, max_wait=3600, **options) as engine:
        streams = []
        for case in cases:
            request = {"max_tokens": case["max_tokens"], "strategy": case["strategy"]}
            streams.append(engine.stream(case["prompt_ids"], **request | case["params"]))
        found = [Reply.join(stream).token_ids for stream in streams]
        wrong = sum(ids != case["output_ids"] for ids, case in zip(found, cases, strict=True))
        kernels = engine.describe()["kernels"]
    print(f"{model.name}: {len(cases) - wrong} of {len(cases)} match, on {kernels} kernels")
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", default="torch")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tensor-parallel-size", type=int)
    parser.add_argument("--only", default="*", metavar="FAMILY")
    options, wrong = vars(parser.parse_args()), 0
    for path in sorted(GOLDENS.glob(f"{options.pop('only')}/golden.json")):
        folder, cases = path.parent, json.loads(path.read_bytes())["cases"]
        if (head := folder / "drafter").exists():  # most heads share a target
            target = folder if (folder / "target").exists() else GOLDENS / "dflash"
            cases = [case | {"strategy": "self_speculation", "params": {}} for case in cases]
            wrong += wrong_cases(target / "target", cases, drafter=head, **options)
        else:
            wrong += wrong_cases(folder, cases, drafter=False, **options)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
