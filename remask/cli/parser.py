"""Parses a server's flags as vLLM does.

They can also come from a file and from variables, and `--api-key` takes several keys, although a
model may follow it too.
"""

import argparse
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from remask.cli import config_file

_FLAG = "--api-key"
_ADDRESS = re.compile(r".+=[^=]+")  # a key in base64 can only end in `=`
# One alphabet of base64 has no `-`, `_` or `.`, and the other has no `/`.
_KEY = re.compile(r"[A-Za-z0-9/]+|sk[-_].*")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


class HelpFormatter(argparse.ArgumentDefaultsHelpFormatter):
    """Shows a flag's default, unless that is empty or the flag's help tells it."""

    def _get_help_string(self, action: argparse.Action) -> str | None:
        is_untold = action.default and "default" not in (action.help or "")
        return super()._get_help_string(action) if is_untold else action.help


class Parser(argparse.ArgumentParser):
    _place = ""  # the variable or the file's line that is being parsed, for errors

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        # A client's `--api-key`, such as that of `remask eval`, takes one key.
        flag = self._option_string_actions.get(_FLAG)
        if args is None or not isinstance(flag, argparse._AppendAction):
            return super().parse_known_args(args, namespace)
        words = list(map(self._with_hyphens, args))
        try:
            more, warnings = self._from_other_sources(words)
        except (OSError, ValueError) as error:
            self.error(str(error))
        arguments, rest = self._parse([*more, *words], namespace)
        arguments.warnings = warnings
        return arguments, rest

    def error(self, message: str) -> NoReturn:
        if self._place:
            self.exit(2, f"{self.prog}: error: {self._place}: {message}\n")
        super().error(message)

    def _with_hyphens(self, word: str) -> str:
        name, equals, value = word.partition("=")
        flag = name.replace("_", "-")
        return f"{flag}{equals}{value}" if flag in self._option_string_actions else word

    def _from_other_sources(self, words: list[str]) -> tuple[list[str], list[str]]:
        """Arguments from --config and variables, and warnings. Typed flags win, then the file."""
        flags, (given, _) = self._option_string_actions, self._parse(words)
        named = (word.partition("=")[0] for word in words)
        taken = {self._setting(flag) for flag in named if flag in flags}
        if getattr(given, "model", None):
            taken.add("model_flag")
        path = given.config or os.environ.get("REMASK_CONFIG")
        filed = config_file.from_file(Path(path).expanduser(), flags) if path else []
        more: list[str] = []
        warnings = list(config_file.unused_variables(flags))
        for entries in (filed, config_file.from_variables(flags)):
            for entry in entries:
                if self._setting(entry.flag) not in taken:
                    self._place = entry.place
                    more += entry.words(flags)
                    self._parse([*more, *words])
                    self._place = ""
                elif entries is not filed:
                    warnings.append(f"{entry.place} is ignored: a flag or --config replaces it")
            taken |= {self._setting(entry.flag) for entry in entries}
        return more, warnings

    def _setting(self, flag: str) -> str:
        """A name that is equal for flags that set the same thing."""
        dest = self._option_string_actions[flag].dest
        return {"unused": flag, "api_key_file": "api_key"}.get(dest, dest)

    def _parse(self, args: list[str], namespace: Any = None) -> Any:
        takes_model = any(action.dest == "model_flag" for action in self._actions)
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
        models = list(filter(_is_local, further))
        named = [] if models else list(filter(_HUB_ID.fullmatch, further))
        models += named
        # A name that is not on this machine is sent to the hub, so it must not possibly be a key.
        if len(models) > 1 or (named and (_KEY.fullmatch(named[0]) or "/" in arguments.api_key[0])):
            self.error(
                f"a word after {_FLAG} could be a key or the model: "
                f"name the model with --model, or give each key as {_FLAG}=KEY"
            )
        if models:
            arguments.model = models[0]
            arguments.api_key.remove(models[0])


def _spread_keys(args: Iterable[str], keeps_addresses: bool) -> tuple[list[str], list[str]]:
    """Rewrite `--api-key a b` as `--api-key a --api-key=b`. Also returns the further keys, [b]."""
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


def _is_local(word: str) -> bool:
    """Whether it is meant as a folder, or names a model in the hub's cache."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cached = Path(HF_HUB_CACHE, f"models--{word.replace('/', '--')}")
    path = Path(word)
    try:  # a folder in one that exists is meant even if it is misspelt
        is_inside = bool(path.parent.name) and path.parent.is_dir()
        return word.startswith("./") or is_inside or cached.is_dir() or bool(word and path.is_dir())
    except OSError:  # too long for a file's name
        return False
