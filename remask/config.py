"""The engine's settings. Each is declared once, with its type, its range and its help.

The keywords of `Engine.load`, the command's flags and the `REMASK_*` variables derive from them.
"""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from remask.bundle.loras import MOST_LORAS
from remask.bundle.precisions import PRECISIONS
from remask.errors import ModelError
from remask.models.families import FAMILIES

DEFAULT_WAIT = 30.0

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "no", "off"), False)
_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}  # as in vLLM


class Defaults(NamedTuple):
    batch: int
    token_budget: int
    cache_share: float  # the most of the spare memory that the KV cache takes


CPU, GPU = Defaults(32, 256, 0.5), Defaults(128, 1024, 0.9)


_HOST = re.compile(r"[\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*")  # or an IPv6 address


class SettingError(ModelError):
    """A setting can't work, so no other runtime or precision is tried."""


class ValueType(NamedTuple):
    """The values that a setting takes, and how one is written in a flag or a variable."""

    accepts: str  # completes "must be ..."
    is_valid: Callable[[Any], object]
    from_text: Callable[[str], Any] = str
    to_text: Callable[[Any], str] = str
    choices: Collection[str] | None = None

    def parse(self, text: str) -> Any:
        with suppress(ValueError, OverflowError):
            if self.is_valid(value := self.from_text(text)):
                return value
        raise ValueError(f"must be {self.accepts}, not {text!r}")


def number(kind: type[float], least: float, most: float = sys.float_info.max) -> ValueType:
    noun = "an integer" if kind is int else "a number"
    bounds = f"from {least} to {most}" if most < sys.float_info.max else f"of at least {least}"
    return ValueType(
        f"{noun} {bounds}", lambda v: isinstance(v, int | kind) and least <= v <= most, kind
    )


def _one_of(*words: str) -> ValueType:
    return ValueType(f"{', '.join(words[:-1])} or {words[-1]}", words.__contains__, choices=words)


def _count_tokens(text: str) -> int:
    return int(float(text[:-1]) * _UNITS[text[-1]]) if text[-1:] in _UNITS else int(text)


def named_loras(given: Mapping[str, Any] | Sequence[str]) -> dict[str, str]:
    """From a mapping, or from vLLM's words: NAME=PATH, or JSON with a `name` and a `path`."""
    pairs: list[tuple[Any, Any]] = list(given.items()) if isinstance(given, Mapping) else []
    for word in () if isinstance(given, Mapping) else given:
        if word.lstrip().startswith("{"):
            own = json.loads(word)
            pairs += [(own["name"], own["path"])] if {"name", "path"} <= own.keys() else own.items()
        else:
            pairs.append((word.partition("=")[0], word.partition("=")[2]))
    named = {name.strip(): os.fspath(path).strip() for name, path in pairs}
    is_usable = all(0 < len(name) <= 256 and path for name, path in named.items())
    if not (is_usable and len(pairs) == len(named) <= MOST_LORAS):
        raise ValueError
    return named


def _are_loras(given: Any) -> bool:
    with suppress(AttributeError, TypeError, ValueError):
        return named_loras(given) is not None
    return False


def _lora_words(text: str) -> list[str]:
    """A variable holds several with spaces or commas between them. A path can have both too."""
    return (
        [text] if text.lstrip().startswith("{") else re.split(r"[\s,]+(?=[^\s,=]+=)", text.strip())
    )


LORAS = ValueType(
    f"up to {MOST_LORAS} of NAME=PATH, each with a name of its own",
    _are_loras,
    _lora_words,
    lambda given: json.dumps(named_loras(given)) if given else "",
)
HOSTS = ValueType(
    "a list of host names, with no scheme, port or path",
    lambda v: (
        isinstance(v, list | tuple) and all(isinstance(h, str) and _HOST.fullmatch(h) for h in v)
    ),
    lambda text: re.split(r"[\s,]+", text.strip(", ")),
    " ".join,
)
BOOLEAN = ValueType("true or false", (True, False).__contains__, lambda t: _BOOLEANS.get(t.lower()))
JSON_OBJECT = ValueType("a JSON object", lambda v: isinstance(v, Mapping), json.loads, json.dumps)
_TEXT = ValueType("text", lambda v: isinstance(v, str))
_PATH = ValueType("a name or a path", lambda v: isinstance(v, str | os.PathLike))
_PATH_OR_OFF = ValueType(
    "a name, a path or False",
    lambda v: isinstance(v, str | os.PathLike | bool),
    lambda text: text != "none" and text,
    lambda v: {True: "", False: "none"}.get(v, str(v)),
)
_DEVICE = ValueType("cpu, cuda or cuda:N", lambda v: re.fullmatch(r"cpu|cuda(:\d+)?", str(v)))
_TOKENS = ValueType(
    "an integer of at least 2 (a flag also takes 8k or 8K)", number(int, 2).is_valid, _count_tokens
)
_NON_NEGATIVE = number(float, 0, math.inf)


class Setting(NamedTuple):
    type: ValueType
    help: str
    metavar: str | None = None
    aliases: tuple[str, ...] = ()  # the flags of vLLM and llama-server


def _setting(kind: ValueType, help_: str, metavar: str | None = None, aliases: str = "") -> Any:
    setting = Setting(kind, help_, metavar, tuple(aliases.split()))
    return field(default=None, metadata={"setting": setting})


# ruff: noqa: RUF009 (`_setting` returns a field)
@dataclass(frozen=True)
class EngineConfig:
    """None stands for the default, which often depends on the model and the machine."""

    model: str | Path | None = _setting(
        _PATH, "a hub id, a checkpoint's folder, a GGUF file or a bundle"
    )
    _: KW_ONLY
    precision: str | None = _setting(
        _one_of(*PRECISIONS), "default: fp32 on a CPU if it fits, and a GPU's fastest"
    )
    revision: str | None = _setting(
        _TEXT, "a hub commit, branch or tag; a branch is looked up anew"
    )
    family: str | None = _setting(
        _one_of(*(family.name for family in FAMILIES)),
        "where the files don't say: %(choices)s",
        "NAME",
    )
    hf_overrides: Mapping[str, Any] | None = _setting(
        JSON_OBJECT, "changes to the model's config.json", "JSON"
    )
    adapter: str | Path | bool | None = _setting(
        _PATH_OR_OFF,
        "an adapter (default: the one made for these weights, or a draft LoRA)",
        "PATH",
    )
    drafter: str | Path | bool | None = _setting(
        _PATH_OR_OFF,
        "a smaller model, a head or mtp, which drafts (default: the known one, if any)",
        "MODEL",
        "--model-draft -md",
    )
    lora_modules: Mapping[str, str | Path] | Sequence[str] | None = _setting(
        LORAS,
        "LoRAs for requests to choose: PEFT folders, hub ids, or outputs of `remask finetune`",
        "NAME=PATH",
    )
    allowed_media_domains: Sequence[str] | None = _setting(
        HOSTS, "hosts that images may be fetched from (default: none, so only data URLs)", "HOST"
    )
    # `runtimes/registry.py` has the names.
    runtime: str | None = _setting(_TEXT, "default: auto, the best that works")
    device: str | None = _setting(_DEVICE, "cpu, cuda or cuda:N (default: a GPU, if there is one)")
    tensor_parallel_size: int | None = _setting(
        number(int, 1, 64),
        "the GPUs that one copy of the model is split over (default: 1)",
        "N",
        "-tp",
    )
    max_context: int | None = _setting(
        _TOKENS,
        "prompt and answer together (default: the model's own, if the KV cache holds it)",
        "TOKENS",
        "--max-model-len --ctx-size -c",
    )
    kv_cache_mb: float | None = _setting(
        number(float, 0), "the pool of KV cache pages (default: a share of free memory)", "MB"
    )
    kv_cache_dtype: str | None = _setting(
        _one_of("auto", "fp8", "int8"),
        "auto is the type of the activations. fp8 halves a GPU's KV cache, and int8 a CPU's "
        "(default: int8 for int8 or int4 weights that stay accurate with it, and else auto)",
    )
    batch_invariant: bool | None = _setting(
        BOOLEAN,
        "on a GPU, a seed gives one text at any load (the default); "
        "without it, cuBLAS or TensorRT serves where it is faster",
    )
    max_batch: int | None = _setting(
        number(int, 1),
        f"running requests (default: {CPU.batch}, or {GPU.batch} on a GPU)",
        "N",
        "--max-num-seqs --parallel -np",
    )
    max_num_batched_tokens: int | None = _setting(
        _TOKENS,
        f"a step's token budget (default: {CPU.token_budget}, "
        f"or {GPU.token_budget} on a GPU, where that is also the most)",
        "TOKENS",
    )
    enforce_eager: bool | None = _setting(BOOLEAN, "on a GPU, capture no CUDA graphs")
    max_wait: float | None = _setting(
        _NON_NEGATIVE,
        f"refuse a request that would queue for longer (default: {DEFAULT_WAIT:g})",
        "SECONDS",
    )
    scheduling_policy: str | None = _setting(
        _one_of("fair", "priority"),
        "fair (the default) gives each API key an equal share; "
        "priority lets a request's priority and user count across keys",
    )
    prefix_cache_mb: float | None = _setting(
        _NON_NEGATIVE,
        "how much of the pool keeps earlier prompts (default: all; 0 shares no prefix)",
        "MB",
    )
    threads: int | None = _setting(number(int, 1), "default: the cores that we may use", "N", "-t")
    gpu_memory_utilization: float | None = _setting(
        number(float, 0.01, 1),
        "of a GPU's whole memory, for the weights and the KV cache (default: what is free)",
        "SHARE",
    )

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            if (value := getattr(self, name)) is not None and not setting.type.is_valid(value):
                raise SettingError(f"{name} must be {setting.type.accepts}, not {value!r}")

    @classmethod
    def from_environment(cls) -> Self:
        """REMASK_MAX_BATCH sets `max_batch`, and so on. An empty variable sets nothing."""
        values = {}
        for name, setting in SETTINGS.items():
            if text := os.environ.get(variable := f"REMASK_{name.upper()}"):
                try:
                    values[name] = setting.type.parse(text)
                except ValueError as error:
                    raise SettingError(f"{variable} {error}") from None
        return cls(**values)

    def to_environment(self) -> dict[str, str]:
        """Every variable, so that none is inherited."""
        variables = {}
        for name, setting in SETTINGS.items():
            value = getattr(self, name)
            variables[f"REMASK_{name.upper()}"] = (
                "" if value is None else setting.type.to_text(value)
            )
        return variables


SETTINGS: dict[str, Setting] = {f.name: f.metadata["setting"] for f in fields(EngineConfig)}
# Those that decide a bundle's contents, and are keywords of `prepare_bundle`.
BUNDLE_SETTINGS = ("precision", "revision", "family", "hf_overrides", "adapter")
