"""Remask and llama.cpp on the same GGUF files: their token ids, and how far each one's logits are
from those of the dequantised weights in fp32.

llama-results tokenizes each text, and saves the logits of every position.
"""

import argparse
import inspect
import tempfile
import textwrap
from pathlib import Path

import gguf
import numpy as np
from scipy.special import log_softmax

from benchmarks.peers import llama
from remask.bundle.bundle import Bundle
from remask.config import CPU
from remask.engine.latency import dummy_batch, dummy_pass
from remask.engine.limits import Limits
from remask.loading.models import prepare_bundle
from remask.runtimes.hardware import usable_cores
from remask.runtimes.memory import weight_bytes
from remask.runtimes.native.runtime import NativeRuntime
from remask.text.tokenizer import Tokenizer
from remask_client import Request

_CONTEXT = 512
# From 32 tokens on, a build with BLAS multiplies in fp32, and not with the kernels that decode.
_PEER_BATCH = 16
_TEXTS = (
    inspect.getsource(textwrap.dedent)[:900].strip(),
    "for (int i = 0; i < 1024; ++i) {\r\n\tsum += a[i] * 3.14159f;  // it's x86_64\r\n}",
    "长江是中国最长的河流。它发源于青藏高原、流经十一个省级行政区、最后在上海注入东海。"
    "2024年的货运量超过了38亿吨。沿岸的城市有重庆、武汉和南京。",
    "We won 🎉🎉! The family 👨‍👩‍👧‍👦 flew to 🇯🇵 and ate 🍣 👍🏽 ❤️ at a naïve café, 🫠 and so on.",
    "Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. The "
    "gluten that kneading develops traps this gas in small bubbles, so the dough swells. In the "
    "oven the bubbles expand once more, and then the starch sets around them.",
)


def peer_results(program: Path, model: Path, text: str) -> tuple[list[int], np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "results.gguf")
        flags = "-p", text, "-c", _CONTEXT, "-ub", _PEER_BATCH, "-t", usable_cores(), "-o", saved
        llama.run(program, "-m", model, *flags)
        found = {each.name: np.array(each.data) for each in gguf.GGUFReader(saved).tensors}
    return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)


def own_logits(bundle: Bundle, texts: list[list[int]]) -> np.ndarray:
    sizes = Limits(_CONTEXT, 1, 0, 0, 1).for_runtime(bundle, CPU.token_budget)
    runtime, logits = NativeRuntime(bundle, sizes, usable_cores()), []
    for ids in texts:
        step = dummy_pass(0, len(ids), Request(prompt=[0]))
        step.ids, step.logit_indices = ids, range(len(ids))
        logits.append(runtime.run(dummy_batch(runtime, step)))
    return np.concatenate(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--program", type=Path, help="llama-results, if not that of `make peers`")
    arguments = parser.parse_args()
    program = arguments.program or llama.program("llama-results")
    print("| File | Same ids | Engine | Weights | RMS error | Mean KL | Same top token |")
    print("|---" * 7 + "|")
    for path in arguments.files:
        results = [peer_results(program, path, text) for text in _TEXTS]
        bundle, texts = prepare_bundle(path, adapter=False), [ids for ids, _ in results]
        same = list(map(Tokenizer(bundle.vocabulary()).encode, _TEXTS)) == texts
        exact = own_logits(prepare_bundle(path, precision="fp32", adapter=False), texts)
        expected = log_softmax(exact, axis=1)
        for engine, size, found in (
            ("Remask", weight_bytes(bundle, "native"), own_logits(bundle, texts)),
            ("llama.cpp", path.stat().st_size, np.concatenate([each for _, each in results])),
        ):
            error = np.sqrt(np.square(found - exact).mean())
            divergence = (np.exp(expected) * (expected - log_softmax(found, axis=1))).sum(1).mean()
            top = np.mean(found.argmax(1) == exact.argmax(1))
            print(
                f"| {path.stem} | {same}, of {len(exact)} | {engine} | {size / 1e6:.0f} MB "
                f"| {error:.3f} | {divergence:.5f} | {top:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
