"""Lets `--api-key` take several keys, as in vLLM, although a model may follow it too."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_FLAG = "--api-key"
_ADDRESS = re.compile(r".+=[^=]+")  # a key in base64 can only end in `=`
_BASE64 = re.compile(r"[A-Za-z0-9+/=]+")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        if args is None or _FLAG not in self._option_string_actions:
            return super().parse_known_args(args, namespace)
        takes_model = "--model" in self._option_string_actions
        words, further = _spread_keys(args, keeps_addresses=not takes_model)
        arguments, rest = super().parse_known_args(words, namespace)
        if takes_model:
            self._settle_model(arguments, further)
        return arguments, rest

    def _settle_model(self, arguments: argparse.Namespace, further: list[str]) -> None:
        """`further` has the words that followed a key, which are keys unless one is the model."""
        if arguments.model and arguments.model_flag:
            self.error("give the model once: as MODEL or with --model")
        arguments.model = arguments.model or arguments.model_flag
        if arguments.model:
            return
        models = list(filter(_is_model, further))
        if len(models) > 1 or (not models and any(map(_HUB_ID.fullmatch, further))):
            self.error(
                f"a word after {_FLAG} could be a key or the model: "
                f"name the model with --model, or give each key as {_FLAG}=KEY"
            )
        if models:
            arguments.model = models[0]
            arguments.api_key.remove(models[0])


def _spread_keys(args: Iterable[str], keeps_addresses: bool) -> tuple[list[str], list[str]]:
    """The words with a flag before each further key, and those keys."""
    words: list[str] = []
    further: list[str] = []
    since_flag = None
    for word in args:
        if word.startswith("-"):
            since_flag = 0 if word.startswith("--ap") and _FLAG.startswith(word) else None
        elif since_flag is not None:
            since_flag += 1
            if since_flag > 1 and keeps_addresses and _ADDRESS.fullmatch(word):
                since_flag = None
            elif since_flag > 1:
                further.append(word)
                word = f"{_FLAG}={word}"
        words.append(word)
    return words, further


def _is_model(word: str) -> bool:
    """Judged on this machine alone, since the word may be a secret."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cached = Path(HF_HUB_CACHE, f"models--{word.replace('/', '--')}")
    try:
        if word and (Path(word).is_dir() or cached.is_dir()):
            return True
    except OSError:  # too long for a file's name
        return False
    # One alphabet of base64 has no `-`, `_` or `.`, and the other has no `/`.
    return "/" in word and not _BASE64.fullmatch(word)
