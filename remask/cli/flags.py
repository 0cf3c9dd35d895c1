"""Flags that several commands share."""

import argparse
import json
import math
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from remask.bundle.precisions import PRECISIONS
from remask.cli import foreign_flags
from remask.engine import limits
from remask.loading.models import DEFAULT_MODEL
from remask.loading.selection import RUNTIMES
from remask.models.families import FAMILIES
from remask_client import InvalidRequest

MODEL_HELP = f"a hub id, a checkpoint's folder or a bundle (default: {DEFAULT_MODEL})"
REVISION_HELP = "a hub commit, branch or tag; a branch is looked up anew"


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if not (math.isfinite(value := kind(text)) and least <= value <= most):
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    convert.__name__ = kind.__name__  # argparse names it in its own message
    return convert


PORT = number(int, 1, 65535)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('must be a JSON object, such as {"name": 1}')
    return value


def add_family_flag(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--family",
        choices=[family.name for family in FAMILIES],
        metavar="NAME",
        help="where the files don't say: %(choices)s",
    )


def add_bundle_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="default: fp32 on a CPU if it fits, and a GPU's fastest",
    )
    foreign_flags.add_precision_aliases(group)
    group.add_argument("--revision", help=REVISION_HELP)
    add_family_flag(group)
    group.add_argument(
        "--hf-overrides",
        type=json_object,
        metavar="JSON",
        help="changes to the model's config.json",
    )
    group.add_argument(
        "--download-dir",
        type=Path,
        metavar="FOLDER",
        help="where hub models are kept (default: HF_HUB_CACHE, or Hugging Face's usual cache)",
    )
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--adapter", metavar="PATH", help="default: the one that was made for these weights"
    )
    either.add_argument(
        "--no-adapter", action="store_true", help="leave out the adapter or draft LoRA"
    )


def use_download_dir(folder: Path) -> None:
    """For this process, where the hub's library may have read the variable, and its children."""
    from huggingface_hub import constants

    constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"] = str(folder.expanduser().absolute())


def bundle_options(arguments: argparse.Namespace) -> dict[str, Any]:
    adapter = arguments.adapter or not arguments.no_adapter
    names = ("precision", "revision", "family", "hf_overrides")
    return {name: getattr(arguments, name) for name in names} | {"adapter": adapter}


def add_engine_flags(parser: argparse.ArgumentParser, runtime: bool = True) -> None:
    group = parser.add_argument_group("engine")
    if runtime:
        group.add_argument("--runtime", choices=RUNTIMES, help="default: auto, the best that works")
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--drafter",
        "--model-draft",
        "-md",
        metavar="MODEL",
        help="a smaller model or a DFlash head that drafts (default: the known one, if any)",
    )
    either.add_argument("--no-drafter", action="store_true", help="use no draft model")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU, if there is one)")
    group.add_argument(
        *("--max-context", "--max-model-len", "--ctx-size", "-c"),
        type=foreign_flags.tokens,
        metavar="TOKENS",
        help="prompt and answer together (default: the model's own, if the KV cache holds it)",
    )
    group.add_argument(
        "--kv-cache-mb",
        type=number(float, 0),
        metavar="MB",
        help="the pool of KV cache pages (default: a share of free memory)",
    )
    group.add_argument(
        "--kv-cache-dtype",
        choices=limits.KV_CACHE_DTYPES,
        help="fp8 halves a GPU's KV cache (default: auto, the type of the activations)",
    )
    group.add_argument(
        "--batch-invariant",
        action=argparse.BooleanOptionalAction,
        help="on a GPU, a seed gives one text at any load (the default); "
        "without it, cuBLAS or TensorRT serves where it is faster",
    )
    group.add_argument(
        *("--max-batch", "--max-num-seqs", "--parallel", "-np"),
        type=number(int, 1),
        metavar="N",
        help=f"running requests (default: {limits.CPU.batch}, or {limits.GPU.batch} on a GPU)",
    )
    group.add_argument(
        "--max-num-batched-tokens",
        type=foreign_flags.tokens,
        metavar="TOKENS",
        help=f"a step's token budget (default: {limits.CPU.token_budget}, "
        f"or {limits.GPU.token_budget} on a GPU, where that is also the most)",
    )
    group.add_argument(
        "--enforce-eager",
        action=argparse.BooleanOptionalAction,
        help="on a GPU, capture no CUDA graphs",
    )
    group.add_argument(
        "--max-wait",
        type=number(float, 0),
        metavar="SECONDS",
        help=f"refuse a request that would queue for longer (default: {limits.DEFAULT_WAIT:g})",
    )
    group.add_argument(
        "--scheduling-policy",
        choices=limits.SCHEDULING_POLICIES,
        help="fair (the default) gives each API key an equal share; "
        "priority lets a request's priority and user count across keys",
    )
    group.add_argument(
        "--prefix-cache-mb",
        type=number(float, 0),
        metavar="MB",
        help="how much of the pool keeps earlier prompts (default: all; 0 shares no prefix)",
    )
    group.add_argument(
        "--threads",
        "-t",
        type=number(int, 1),
        metavar="N",
        help="default: the cores that we may use",
    )
    group.add_argument(
        "--gpu-memory-utilization",
        type=number(float, 0.01, 1),
        metavar="SHARE",
        help="of a GPU's whole memory, for the weights and the KV cache (default: what is free)",
    )
    foreign_flags.add_engine_aliases(group)


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = [
        "runtime",
        "device",
        "gpu_memory_utilization",
        *(field.name for field in fields(limits.Limits)),
    ]
    drafter = arguments.drafter != "none" and (arguments.drafter or not arguments.no_drafter)
    return {name: getattr(arguments, name, None) for name in names} | {"drafter": drafter}


def loading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `Engine.load` that were given."""
    given = bundle_options(arguments) | engine_options(arguments)
    usual = {"adapter": True, "drafter": True}
    return {name: value for name, value in given.items() if value is not usual.get(name)}


def refuse_loading_flags(arguments: argparse.Namespace) -> None:
    for name in loading_options(arguments):
        raise InvalidRequest(f"--{name.replace('_', '-')} is the server's to set, with --url")


def add_encoding_flag(parser: argparse.ArgumentParser) -> None:
    def encoding(name: str) -> str:
        try:
            "?".encode(name)
        except LookupError:
            raise argparse.ArgumentTypeError(f"there is no text encoding named {name}") from None
        return name

    parser.add_argument(
        "--encoding",
        type=encoding,
        metavar="NAME",
        help="of the input file, such as cp1252 (default: UTF-8, UTF-16 or UTF-32)",
    )
