"""How far int8 and int4 are from fp32, beside llama.cpp's Q8_0, Q4_0 and Q4_K_M.

All are scored on the second half of every window of a text, as llama-perplexity does. That program
saves logprobs only down to 16 below the best, so all get that floor. It needs `make peers`.
The logprobs of fp32 and of llama.cpp are kept in .tools/logprobs until you delete them.
"""

import argparse
import hashlib
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from scipy.special import log_softmax

from benchmarks.launch import TOOLS
from benchmarks.peers import client, llama
from remask.bundle.bundle import Bundle
from remask.config import CPU
from remask.engine.latency import dummy_batch, dummy_pass
from remask.engine.limits import Limits
from remask.loading.models import DEFAULT_MODEL, pinned, prepare_bundle
from remask.runtimes.hardware import usable_cores
from remask.runtimes.memory import weight_bytes
from remask.runtimes.native.runtime import NativeRuntime
from remask.text.tokenizer import Tokenizer
from remask_client import Request
from remask_export.checkpoint.checkpoint import Checkpoint

_WINDOW, _FLOOR = 256, 16
_KINDS = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}


def cached(key: str, make: Callable[[], tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    path = TOOLS / "logprobs" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(unfinished := path.with_suffix(".partial.npz"), *make())
        unfinished.rename(path)
    with np.load(path) as saved:
        return list(saved.values())


def peer_bytes(path: Path) -> int:
    """A pass reads the whole embedding only if it is the LM head too."""
    sizes = {each.name: int(each.n_bytes) for each in gguf.GGUFReader(path).tensors}
    return sum(sizes.values()) - sizes["token_embd.weight"] * ("output.weight" in sizes)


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


def own_logprobs(bundle: Bundle, windows: np.ndarray) -> np.ndarray:
    sizes = Limits.plan(bundle, max_context=_WINDOW).for_runtime(bundle, CPU.token_budget)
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
    parser.add_argument("--precisions", nargs="+", choices=_KINDS, default=list(_KINDS))
    arguments = parser.parse_args()
    model = arguments.model
    checkpoint = Checkpoint.open(model, pinned(model, None))
    text = client.document(Tokenizer(checkpoint.vocabulary), arguments.windows * _WINDOW + 16)
    key = f"{checkpoint.weights.folder} {text}"

    def theirs(kind: str) -> list[np.ndarray]:
        return cached(f"{kind} {key}", partial(peer_logprobs, model, kind, text))

    def show(name: str, size: int, found: np.ndarray) -> None:
        divergence = (weights * (exact - found)).sum(1).mean()
        same = f"{np.mean(found.argmax(1) == exact.argmax(1)):.1%} of {len(exact)}"
        print(f"| {name} | {size / 1e6:.0f} MB | {divergence:.5f} | {same} |", flush=True)

    bundle_in = partial(prepare_bundle, model)
    windows = theirs(_KINDS[arguments.precisions[0]][0])[0]
    (exact,) = cached(f"fp32 {key}", lambda: (own_logprobs(bundle_in(precision="fp32"), windows),))
    weights = np.exp(exact) * (exact > exact.min(1, keepdims=True))
    print("| | Weights that a pass reads | Mean KL divergence | Same top token |")
    print("|---" * 4 + "|")
    for precision in arguments.precisions:
        bundle = bundle_in(precision=precision)
        show(precision, weight_bytes(bundle, "native"), own_logprobs(bundle, windows))
        for kind in _KINDS[precision]:
            show(kind, peer_bytes(llama.gguf(model, kind)), theirs(kind)[1])


if __name__ == "__main__":
    main()
