"""Plain batched generation in PyTorch, which writes the text that an adapter learns from."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from remask.runtimes.autograd import Memory, Network

_PREFILL_ROWS = 8


@torch.inference_mode()
def roll_out(
    network: Network,
    prompts: Sequence[list[int]],
    temperatures: Sequence[float],
    max_tokens: int,
    stop_ids: Collection[int],
    seed: int,
) -> list[list[int]]:
    """Continue each prompt. A continuation that ended by itself keeps its stop id."""
    a, device = network.architecture, network.device
    generator = torch.Generator(device).manual_seed(seed)
    longest = max(map(len, prompts))
    # Prompts are padded on the left, so that every row writes to the same slot.
    padding = torch.tensor([longest - len(prompt) for prompt in prompts], device=device)
    ids = torch.tensor([[0] * (longest - len(p)) + p for p in prompts], device=device)
    shape = (a.layers, 2, len(prompts), a.kv_heads, longest + max_tokens, a.head_dim)
    cache = torch.zeros(shape, device=device, dtype=network.dtype)
    groups = zip(
        ids.split(_PREFILL_ROWS),
        padding.split(_PREFILL_ROWS),
        cache.split(_PREFILL_ROWS, 2),
        strict=True,
    )
    hidden = torch.cat(
        [_forward(network, i[:, p.min() :], int(p.min()), p, c) for i, p, c in groups]
    )
    heat = torch.tensor(temperatures, device=device)
    outputs: list[list[int]] = [[] for _ in prompts]
    live = list(range(len(prompts)))
    for slot in range(longest, longest + max_tokens):
        tokens = _sample(network.logits(hidden), heat[live], generator)
        for row, token in zip(live, tokens.tolist(), strict=True):
            outputs[row].append(token)
        for index in reversed(range(len(live))):
            if outputs[live[index]][-1] in stop_ids:  # the last live row takes its place
                last = len(live) - 1
                cache[:, :, index] = cache[:, :, last]
                for column in (tokens, padding):
                    column[index] = column[last]
                live[index] = live[last]
                live.pop()
        if not live:
            break
        rows = len(live)
        hidden = _forward(network, tokens[:rows, None], slot, padding[:rows], cache[:, :, :rows])
    return outputs


def _forward(network: Network, ids: Tensor, start: int, padding: Tensor, cache: Tensor) -> Tensor:
    """Write `ids` to the slots from `start`, and return the last one's hidden state."""
    first, end = int(padding.min()), start + ids.shape[1]
    slots = torch.arange(first, end, device=ids.device)
    new = slots[start - first :]
    visible = (slots <= new[:, None]) & (slots >= padding[:, None, None])
    positions = (new - padding[:, None]).clamp(min=0)
    memory = _writing_to(cache[..., first:end, :], len(new))
    return network.run(network.embed(ids), positions, visible, memory)[:, -1]


def _writing_to(cache: Tensor, count: int) -> Memory:
    def memory(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = cache[layer]
        keys[:, :, -count:], values[:, :, -count:] = k, v
        return keys, values

    return memory


def _sample(logits: Tensor, temperatures: Tensor, generator: torch.Generator) -> Tensor:
    """Draw among the 40 likeliest tokens: the tail only adds nonsense to learn from."""
    top = logits.topk(min(40, logits.shape[-1]))
    weights = (top.values / temperatures[:, None].clamp(min=1e-4)).softmax(-1)
    return top.indices.gather(1, torch.multinomial(weights, 1, generator=generator))[:, 0]
