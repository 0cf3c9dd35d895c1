"""Flags of vLLM and llama-server that are translated, ignored or refused.

Plain aliases are declared with their settings, in `config.py`.
"""

import argparse
from collections.abc import Sequence
from typing import Any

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
    "--jinja",
    "--cont-batching",
)
_NEEDLESS_SETTINGS = ("--tool-call-parser", "--reasoning-parser", "--n-gpu-layers", "-ngl")
_REFUSED = {
    ("--chat-template", "--chat-template-file"): "put chat_template.jinja in the model's folder",
    ("--speculative-config",): "use --drafter MODEL",
    ("--enable-lora", "--lora-modules", "--lora"): "merge the LoRA into its base model",
}


class _Dtype(argparse.Action):
    """`--quantization` wins over `--dtype`, in whichever order the two come."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        namespace.precision = namespace.precision or _DTYPES[value]


class _Refuse(argparse.Action):
    def __call__(
        self, parser: Any, namespace: Any, value: str | Sequence[Any] | None, flag: Any = None
    ) -> None:
        if value != self.default:
            parser.error(f"{flag} is unsupported: {self.const}")


def add_precision_aliases(group: argparse._ActionsContainer) -> None:
    hidden: dict[str, Any] = {"dest": "precision", "help": argparse.SUPPRESS}
    group.add_argument("--dtype", choices=_DTYPES, action=_Dtype, **hidden)
    group.add_argument("--quantization", choices=["fp8"], **hidden)


def add_engine_aliases(group: argparse._ActionsContainer) -> None:
    hidden: dict[str, Any] = {"dest": "unused", "help": argparse.SUPPRESS}
    group.add_argument(*_NEEDLESS_SWITCHES, action="store_true", **hidden)
    group.add_argument(*_NEEDLESS_SETTINGS, **hidden)
    for flags, remedy in _REFUSED.items():
        group.add_argument(*flags, action=_Refuse, nargs="*", const=remedy, **hidden)
    whole = "each GPU serves a whole copy of the model"
    group.add_argument(
        "--tensor-parallel-size", "-tp", action=_Refuse, default="1", const=whole, **hidden
    )
    group.add_argument(
        "--no-enable-prefix-caching",
        action="store_const",
        const=0.0,
        dest="prefix_cache_mb",
        help=argparse.SUPPRESS,
    )
