"""Block diffusion at Qwen3-0.6B's shape: Remask beside a PyTorch loop that keeps no cache.

Both reveal the one most confident mask of a block of 32 at each pass, in fp32.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.random_checkpoint import MASK_ID, write_random_checkpoint
from remask import Engine
from remask.loading.models import prepare_bundle

_BLOCK = 32


@torch.inference_mode()
def plain_loop(model: Any, prompt: list[int], tokens: int) -> list[int]:
    """Runs the prompt and all blocks so far at every pass, with logits for the last block only."""
    ids = torch.tensor(prompt)
    while len(ids) < len(prompt) + tokens:
        size = min(_BLOCK, len(prompt) + tokens - len(ids))
        ids = torch.cat([ids, torch.full([size], MASK_ID)])
        blocks = (torch.arange(len(ids)) - len(prompt)) // _BLOCK
        visible = (blocks[:, None] >= blocks)[None, None]
        for _ in range(size):
            output = model(ids[None], attention_mask=visible, logits_to_keep=size, use_cache=False)
            probabilities = output.logits[0].softmax(-1)
            probabilities[:, MASK_ID] = 0
            best = probabilities.max(-1)
            surest = best.values.where(ids[-size:] == MASK_ID, -1).argmax()
            ids[surest - size] = best.indices[surest]
    return ids[len(prompt) :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=64)
    arguments = parser.parse_args()
    prompt = random.Random(0).choices(range(100_000), k=arguments.prompt_tokens)
    tokens = arguments.new_tokens

    with tempfile.TemporaryDirectory() as scratch:
        folder = write_random_checkpoint(Path(scratch), "qwen3-0.6b-bd3lm")
        with Engine.load(prepare_bundle(folder, output=Path(scratch, "bundle")).path) as engine:
            began = time.perf_counter()
            reply = engine.generate(prompt, max_tokens=tokens, strategy="low_confidence")
            ours = time.perf_counter() - began
        torch.set_num_threads(engine.limits.threads)
        model = transformers.Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.float32)
        plain_loop(model, prompt[:_BLOCK], 1)  # warms it up
        began = time.perf_counter()
        expected = plain_loop(model, prompt, tokens)
        theirs = time.perf_counter() - began

    same = sum(a == b for a, b in zip(reply.token_ids, expected, strict=True))
    print(f"Remask: {ours:.1f} s, {tokens / ours:.2f} tokens/s, {reply.passes} passes")
    print(f"Plain loop: {theirs:.1f} s, {tokens / theirs:.2f} tokens/s")
    print(f"Ratio: {theirs / ours:.1f}x. Same tokens: {same} of {tokens}")


if __name__ == "__main__":
    main()
