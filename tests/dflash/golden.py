"""The golden target and head, and what the authors' loop made of them."""

import json
import shutil

from tests.goldens import ROOT

TARGET, HEAD = ROOT / "dflash/target", ROOT / "dflash/drafter"
CASES = json.loads((ROOT / "dflash/golden.json").read_text())["cases"]
CONFIG = json.loads((HEAD / "config.json").read_text())
ON_GPU = ("torch", "onnxruntime-gpu", "tensorrt")
LIMITS = {"max_context": 192, "max_batch": 9, "kv_cache_mb": 8, "threads": 1}


def cases_of(block_size):
    return [case for case in CASES if case["params"]["block_size"] == block_size]


def request_of(case):
    options = {"width": 16, "copy_guesses": False, "temperature": 0}
    return {"prompt": case["prompt_ids"], "max_tokens": case["max_tokens"], **options}


def rounds_of(case):
    """The whole rounds, in the form of the `drafts` fixture."""
    text, end = case["prompt_ids"] + case["output_ids"], len(case["prompt_ids"]) + 1
    rounds = list(zip(case["drafts"], case["accepted"], strict=True))
    for draft, accepted in rounds[: case["whole_rounds"]]:
        yield tuple(text[:end]), draft
        end += accepted + 1


def missing_rounds(cases, drafts):
    return [each for case in cases for each in rounds_of(case) if each not in drafts]


def changed_head(folder, **changes):
    shutil.copytree(HEAD, folder)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder
