"""Flags that several commands share. Those of the model and the engine derive from `SETTINGS`."""

import argparse
import os
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from remask import config
from remask.config import BOOLEAN, BUNDLE_SETTINGS, HOSTS, JSON_OBJECT, LORAS, SETTINGS, ValueType
from remask.loading.models import DEFAULT_MODEL
from remask.runtimes.registry import RUNTIMES
from remask_client import InvalidRequest

MODEL_HELP = f"{SETTINGS['model'].help} (default: {DEFAULT_MODEL})"
# Flags of vLLM and llama-server that are translated, ignored or refused. Plain aliases are
# declared with their settings, in `config.py`.
_DTYPES = {
    "auto": None,
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float": "fp32",
}
# What these ask for is always on, or is found from the checkpoint.
_NEEDLESS_SWITCHES = (
    "--enable-prefix-caching",
    "--enable-chunked-prefill",
    "--enable-auto-tool-choice",
    "--trust-remote-code",
    "--disable-log-requests",
    "--enable-lora",
    "--jinja",
    "--cont-batching",
)
_NEEDLESS_SETTINGS = (
    "--tool-call-parser",
    "--reasoning-parser",
    "--n-gpu-layers",
    "-ngl",
    "--max-loras",
    "--max-cpu-loras",
    "--max-lora-rank",
    "--distributed-executor-backend",
)
_REFUSED = {
    ("--chat-template", "--chat-template-file"): "put chat_template.jinja in the model's folder",
    ("--speculative-config",): "use --drafter MODEL",
    ("--lora",): "use --lora-modules NAME=PATH, with the LoRA's PEFT folder",
}


def _argument_type(kind: ValueType) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return kind.parse(text)
        except ValueError as error:  # argparse would replace its message
            raise argparse.ArgumentTypeError(error) from None

    return parse


def number(kind: type, *bounds: float) -> Callable[[str], Any]:
    return _argument_type(config.number(kind, *bounds))


PORT = number(int, 1, 65535)
json_object = _argument_type(JSON_OBJECT)


def add_setting(group: argparse._ActionsContainer, name: str) -> None:
    setting, flag = SETTINGS[name], f"--{name.replace('_', '-')}"
    form: dict[str, Any] = {"metavar": setting.metavar}
    if setting.type is BOOLEAN:
        form = {"action": argparse.BooleanOptionalAction}
    elif choices := ("auto", *RUNTIMES) if name == "runtime" else setting.type.choices:
        form["choices"] = choices
    else:
        form["type"] = _argument_type(setting.type)
    if setting.type in (LORAS, HOSTS):
        form |= {"nargs": "+", "action": _Words}
    if name in ("adapter", "drafter"):
        group = group.add_mutually_exclusive_group()
        group.add_argument(
            f"--no-{name}", action="store_const", const=False, dest=name, help=f"use no {name}"
        )
    group.add_argument(flag, *setting.aliases, help=setting.help, **form)


def add_bundle_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    for name in BUNDLE_SETTINGS:
        add_setting(group, name)
    hidden: dict[str, Any] = {"dest": "precision", "help": argparse.SUPPRESS}
    group.add_argument("--dtype", choices=_DTYPES, action=_Dtype, **hidden)
    group.add_argument("--quantization", choices=["fp8"], **hidden)
    group.add_argument(
        "--download-dir",
        type=Path,
        metavar="FOLDER",
        help="where hub models are kept (default: HF_HUB_CACHE, or Hugging Face's usual cache)",
    )


def add_loading_flags(parser: argparse.ArgumentParser, runtime: bool = True) -> None:
    add_bundle_flags(parser)
    group = parser.add_argument_group("engine")
    for name in SETTINGS:
        if name not in ("model", *BUNDLE_SETTINGS) and (runtime or name != "runtime"):
            add_setting(group, name)
    _add_engine_aliases(group)


def use_download_dir(folder: Path) -> None:
    """For this process, where the hub's library may have read the variable, and its children."""
    from huggingface_hub import constants

    constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"] = str(folder.expanduser().absolute())


def loading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Engine.load` that were given as flags, but for the model."""
    values = {name: getattr(arguments, name, None) for name in SETTINGS if name != "model"}
    return {name: value for name, value in values.items() if value is not None}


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


class _Dtype(argparse.Action):
    """`--quantization` wins over `--dtype`, in whichever order the two come."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        namespace.precision = namespace.precision or _DTYPES[value]


class _Words(argparse._AppendAction):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        setattr(namespace, self.dest, list(chain(getattr(namespace, self.dest) or (), *value)))


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        parser.error(f"{flag} is unsupported: {self.const}")


def _add_engine_aliases(group: argparse._ActionsContainer) -> None:
    hidden: dict[str, Any] = {"dest": "unused", "help": argparse.SUPPRESS}
    group.add_argument(*_NEEDLESS_SWITCHES, action="store_true", **hidden)
    group.add_argument(*_NEEDLESS_SETTINGS, **hidden)
    for flags, remedy in _REFUSED.items():
        if flags[0] not in group._option_string_actions:  # a request has its own --lora
            group.add_argument(*flags, action=_Refuse, nargs="*", const=remedy, **hidden)
    group.add_argument(
        "--no-enable-prefix-caching",
        action="store_const",
        const=0.0,
        dest="prefix_cache_mb",
        help=argparse.SUPPRESS,
    )
