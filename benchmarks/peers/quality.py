"""How far int8 and int4 are from fp32, beside llama.cpp's Q8_0 and Q4_0, on the same tokens.

Each is scored on the second half of every window of a text, as llama-perplexity does. That program
saves logprobs only down to 16 below the best, so all get that floor. It needs `make peers`.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

from benchmarks.peers import client, llama
from remask.config import CPU
from remask.engine.latency import dummy_batch, dummy_pass
from remask.engine.limits import Limits
from remask.loading.models import DEFAULT_MODEL, prepare_bundle
from remask.runtimes.hardware import usable_cores
from remask.runtimes.native.runtime import NativeRuntime
from remask.text.tokenizer import Tokenizer
from remask_client import Request

_WINDOW, _FLOOR = 256, 16


def peer_logprobs(model: str, kind: str, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The windows' tokens, and a row of logprobs for each position that is scored."""
    with tempfile.TemporaryDirectory() as scratch:
        given, saved = Path(scratch, "text"), Path(scratch, "logprobs")
        given.write_text(text, encoding="utf-8")
        flags = "-f", given, "-c", _WINDOW, "-t", usable_cores(), "--save-all-logits", saved
        llama.run(llama.program("llama-perplexity"), "-m", llama.gguf(model, kind), *flags)
        data = saved.read_bytes()
    window, vocab, count = np.frombuffer(data, np.int32, 3, offset=8).tolist()
    tokens = np.frombuffer(data, np.int32, count * window, offset=20)
    row = np.dtype([("scale", "f"), ("least", "f"), ("codes", "H", vocab + vocab % 2)])
    rows: Any = np.frombuffer(data, row, offset=20 + tokens.nbytes)
    logprobs = rows["codes"][:, :vocab] * rows["scale"][:, None] + rows["least"][:, None]
    return tokens.reshape(count, window), logprobs


def own_logprobs(model: str, precision: str, windows: np.ndarray) -> np.ndarray:
    bundle = prepare_bundle(model, precision=precision)
    sizes = Limits(_WINDOW, 1, 0, 0, 1).for_runtime(bundle, CPU.token_budget)
    runtime, logits = NativeRuntime(bundle, sizes, usable_cores()), []
    for window in windows:
        step = dummy_pass(0, _WINDOW, Request(prompt=[0]))
        step.ids, step.logit_indices = window.tolist(), range(_WINDOW // 2, _WINDOW - 1)
        logits.append(runtime.run(dummy_batch(runtime, step)))
    logprobs = log_softmax(np.concatenate(logits), axis=1)
    return np.maximum(logprobs, logprobs.max(1, keepdims=True) - _FLOOR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder")
    parser.add_argument("--windows", type=int, default=16, help=f"of {_WINDOW} tokens")
    arguments = parser.parse_args()
    model, exact = arguments.model, np.zeros(0)
    tokenizer = Tokenizer(prepare_bundle(model).vocabulary())
    text = client.document(tokenizer, arguments.windows * _WINDOW + 16)
    print("| | Mean KL divergence | Same top token |\n|---|---|---|")
    for precision, kind in llama.QUANTISATIONS.items():
        windows, theirs = peer_logprobs(model, kind, text)
        exact = own_logprobs(model, "fp32", windows) if not exact.size else exact
        weights = np.exp(exact) * (exact > exact.min(1, keepdims=True))
        for name, found in ((precision, own_logprobs(model, precision, windows)), (kind, theirs)):
            divergence = (weights * (exact - found)).sum(1).mean()
            same = np.mean(found.argmax(1) == exact.argmax(1))
            print(f"| {name} | {divergence:.5f} | {same:.1%} of {len(exact)} |", flush=True)


if __name__ == "__main__":
    main()
