"""Where each of a draft head's weights comes from: its own checkpoint, or its target's bundle."""

from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from remask.bundle.bundle import Bundle
from remask.bundle.files import read_json
from remask.errors import ModelError
from remask.forward import MAX_DRAFT_WIDTH
from remask.models.architecture import Config, Head
from remask.models.builtin_heads import Assistant, Mtp
from remask.models.families import (
    DFLASH,
    Decoding,
    Family,
    Tensors,
    gemma4_tensors,
    standard_tensors,
)
from remask.models.gemma4 import Gemma4
from remask.models.head_config import HeadConfig, is_assistant
from remask.models.qwen3_5 import Qwen35, qwen35_tensors
from remask.program.ops import Weight
from remask.program.tracer import SHIFT
from remask_export.checkpoint.weights import Weights

CONTEXT_KV = "context_kv"  # every layer's key and value projections again, as one matrix

_EMBEDDING, _HEAD = "embedding.weight", "head.weight"
_ONE_AT_A_TIME = Decoding((), "causal", block_size=MAX_DRAFT_WIDTH)


class HeadSource(NamedTuple):
    head: Head
    family: Family
    borrowed: Mapping[str, str]  # weights that are copied, with their names in the target's bundle

    def open(self, folder: Path) -> Weights:
        """Raises if a tensor is missing, or is not used."""
        skipped = {*self.borrowed, f"{SHIFT}.weight"}
        own = {n: weight for n, weight in weights_of(self.head).items() if n not in skipped}
        return Weights(folder, self.family, replace(self.head, tied=False), own)


def weights_of(head: Head) -> dict[str, Weight]:
    return {**head.program.weights, **head.context().weights}


def embedding_scale(target: Bundle) -> float:
    return target.architecture.hidden**0.5 if "gemma" in target.architecture.name else 1


def read_source(
    folder: Path,
    model: str,
    target: Bundle,
    flipped: Container[str] = (),
    stored: Container[str] = (),
) -> HeadSource:
    """`stored` has the names of the checkpoint's tensors, once they are downloaded."""
    config, a, base = read_json(folder / "config.json"), target.architecture, target.recipe.origin
    mismatch = f"the drafter {model} was made for another target than {base.model}"
    if is_assistant(config):
        return _assistant_source(config, target, mismatch, stored)
    if (folder / "mask_embedding.pt").exists():
        raise ModelError(f"{model} is a head with a mask_embedding.pt, which is unsupported")
    given = HeadConfig.read(config, model, embedding_scale(target), flipped)
    if problems := given.problems_with(a, base.fingerprint):
        raise ModelError(f"{mismatch}: {'; '.join(problems)}")
    borrowed = {} if "embed_tokens.weight" in stored else {_EMBEDDING: _EMBEDDING}
    has_own_head = "lm_head.weight" in stored or given.architecture.draft_vocab
    is_tied = a.tied and bool(borrowed) and not has_own_head
    if not (has_own_head or is_tied):
        borrowed[_HEAD] = _EMBEDDING if a.tied else _HEAD
    head = replace(given.architecture, max_positions=a.max_positions, tied=is_tied)
    return HeadSource(head, block_family(given), borrowed)


def block_family(given: HeadConfig) -> Family:
    head, layer = given.architecture, "layers.{}"
    every = gemma4_tensors("model") if head.is_gemma else standard_tensors()
    tensors = _without_prefix(every, "model.")
    kinds = "kk" if given.keys_are_values else "kv"
    tensors["qkv"] = tuple(f"{layer}.self_attn.{kind}_proj" for kind in f"q{kinds}")
    tensors[CONTEXT_KV] = tuple(p.format(n) for n in range(head.layers) for p in tensors["qkv"][1:])
    for part in ("attention", "mlp"):
        tensors[f"{part}_base"] = (f"{layer}.{part}_conv.base_kernel$",)
        tensors[f"{part}_taps"] = (f"{layer}.{part}_conv.kernel_projection",)
    pair = "markov_head.markov_w1", "markov_head.markov_w2"
    if head.top_k:
        pair = "candidate_selector.predecessor_codebook$", "candidate_selector.successor_codebook$"
    tensors |= {
        "fc": ("fc",),
        "hidden_norm": ("hidden_norm",),
        "id_offsets": ("d2t$",),
        "predecessors": pair[:1],
        "successors": pair[1:],
        "projection": ("candidate_selector.hidden_projection",),
        "confidence": ("confidence_head.proj",),
        "confidence_bias": ("confidence_head.proj.bias$",),
    }
    decoding = Decoding((), "block", block_size=given.block_size, mask_id=given.mask_id)
    # `t2d` says what `d2t` does.
    return Family(DFLASH, (), decoding, tensors=tensors, skipped_tensors="^t2d$")


def mtp_source(target: Qwen35) -> HeadSource:
    tensors = {
        **qwen35_tensors("mtp"),
        "fc": ("mtp.fc",),
        "embedding_norm": ("mtp.pre_fc_norm_embedding",),
        "hidden_norm": ("mtp.pre_fc_norm_hidden",),
    }
    borrowed = {_EMBEDDING: _EMBEDDING, "target_norm.weight": "norm.weight"}
    family = Family(DFLASH, (), _ONE_AT_A_TIME, tensors=tensors, skipped_tensors=r"^(?!mtp\.)")
    return HeadSource(Mtp.of(target), family, borrowed | ({} if target.tied else {_HEAD: _HEAD}))


def _assistant_source(
    config: Config, target: Bundle, mismatch: str, stored: Container[str]
) -> HeadSource:
    if not isinstance(a := target.architecture, Gemma4):
        raise ModelError(f"{mismatch}: it is an assistant for Gemma 4")
    head = Assistant.of(config, a)
    compared = (
        ("backbone_hidden_size", config.get("backbone_hidden_size"), a.hidden),
        ("vocabulary size", head.vocab, a.vocab),
        ("head sizes", (head.head_dim, head.full_head_dim), (a.head_dim, a.full_head_dim)),
    )
    if problems := [f"its {what} is {x}, not {y}" for what, x, y in compared if x != y]:
        raise ModelError(f"{mismatch}: {'; '.join(problems)}")
    borrowed = {_EMBEDDING: _EMBEDDING, "target_norm.weight": "norm.weight"}
    for name, weight in head.context().weights.items():
        if name.startswith("target.layers."):
            layer = head.tapped_layers[weight.numbers[0]] + 1
            borrowed[name] = f"layers.{layer}.{name.split('.', 3)[3]}"
    tensors = {
        **gemma4_tensors("model"),
        "fc": ("pre_projection",),
        "feedback": ("post_projection",),
        "head": ("lm_head" if "lm_head.weight" in stored else "model.embed_tokens",),
    }
    # The centroids only save multiplying by all of a small LM head.
    unused = r"^(masked_embedding|model\.embed_tokens)\."
    family = Family(DFLASH, (), _ONE_AT_A_TIME, tensors=tensors, skipped_tensors=unused)
    return HeadSource(head, family, borrowed)


def _without_prefix(tensors: Tensors, prefix: str) -> dict[str, tuple[str, ...]]:
    return {name: tuple(p.removeprefix(prefix) for p in parts) for name, parts in tensors.items()}
