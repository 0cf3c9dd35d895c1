"""Parses a server's flags as vLLM does.

They can also come from a file and from variables, and `--api-key` takes several keys, although a
model may follow it too.
"""

import argparse
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from remask.config import BOOLEAN
from remask.serving.access import listed

_FLAG = "--api-key"
_ADDRESS = re.compile(r".+=[^=]+")  # a key in base64 can only end in `=`
# One alphabet of base64 has no `-`, `_` or `.`, and the other has no `/`.
_KEY = re.compile(r"[A-Za-z0-9/]+|sk[-_].*")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_PREFIX = "REMASK_"
_LISTS = {"REMASK_API_KEYS": "--api-key", "REMASK_CORS_ORIGINS": "--cors-origin"}
_FOR_EVERY_COMMAND = ("REMASK_HOME", "REMASK_CFLAGS", "REMASK_API_KEY")
_NOT_SETTINGS = ("--help", "--config")
_YAML_NULL = "tag:yaml.org,2002:null"

Flags = Mapping[str, argparse.Action]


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
        filed = from_file(Path(path).expanduser(), flags) if path else []
        more: list[str] = []
        warnings = list(unused_variables(flags))
        for entries in (filed, from_variables(flags)):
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
    """Whether it is meant as a folder or a file, or names a model in the hub's cache."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cached = Path(HF_HUB_CACHE, f"models--{word.partition(':')[0].replace('/', '--')}")
    path = Path(word)
    try:  # a folder in one that exists is meant even if it is misspelt
        is_inside = bool(path.parent.name) and path.parent.is_dir()
        return word.startswith("./") or is_inside or cached.is_dir() or bool(word and path.exists())
    except OSError:  # too long for a file's name
        return False


class Entry(NamedTuple):
    place: str  # for messages: a variable's name, or a file's line
    flag: str
    values: list[str]

    def words(self, flags: Flags) -> list[str]:
        """The entry as command-line arguments."""
        action = flags[self.flag]
        if len(self.values) > 1 and not isinstance(action, argparse._AppendAction):
            raise ValueError(f"{self.flag} takes one value")
        if action.nargs != 0:
            return [f"{self.flag}={value}" for value in self.values]
        opposite = f"--no-{self.flag.removeprefix('--')}"
        if BOOLEAN.parse(self.values[0]):
            return [self.flag]
        return [opposite] if opposite in flags else []


def from_file(path: Path, flags: Flags) -> list[Entry]:
    """Values are taken as they are written, so that a key such as 0123 or `no` stays that text."""
    import yaml

    try:
        with path.open("rb") as file:  # from a stream, an error quotes no line, and so no key
            root = yaml.compose(file, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{path} must hold lines such as `port: 8080`")
        entries: dict[str, Entry] = {}
        for key, node in root.value:
            place = f"{path}, line {key.start_mark.line + 1}"
            flag = "--" + str(key.value).lstrip("-").replace("_", "-")
            if flag not in flags or flag in _NOT_SETTINGS:
                raise ValueError(f"{place}: there is no setting {flag[2:]}{_hint(flag, flags)}")
            if flag in entries:
                raise ValueError(f"{place}: {flag[2:]} is set twice")
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            if not items or any(map(_is_blank, items)):
                raise ValueError(f"{place}: {flag[2:]} has no value")
            entries[flag] = Entry(place, flag, list(map(_text_of, items)))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return list(entries.values())


def from_variables(flags: Flags) -> list[Entry]:
    """REMASK_MAX_BATCH stands for --max-batch, and so on."""
    return [
        Entry(name, flag, listed(name) if name in _LISTS else [os.environ[name].strip()])
        for name in _variables()
        if (flag := _flag_of(name)) in flags and flag not in _NOT_SETTINGS and not _is_link(name)
    ]


def unused_variables(flags: Flags | None) -> Iterator[str]:
    """A warning for each. `flags` are a server's, and None for any other command."""
    for name in _variables():
        if name in _FOR_EVERY_COMMAND or name.startswith("REMASK_TEST_"):
            continue
        if flags is None:
            yield f"{name} is ignored: only `serve` and `gateway` take flags from variables"
        elif _is_link(name):
            yield f"{name} is ignored: it is the address of a Kubernetes Service"
        elif (flag := _flag_of(name)) not in flags:
            yield f"{name} is ignored: this command has no flag {flag}{_hint(flag, flags)}"


def _variables() -> list[str]:
    return sorted(n for n, value in os.environ.items() if n.startswith(_PREFIX) and value.strip())


def _flag_of(variable: str) -> str:
    return _LISTS.get(variable) or "--" + variable.removeprefix(_PREFIX).lower().replace("_", "-")


def _is_link(variable: str) -> bool:
    """Kubernetes sets REMASK_PORT to such a URL beside a Service that is named remask."""
    return os.environ[variable].startswith("tcp://")


def _hint(flag: str, flags: Flags) -> str:
    return "".join(f" (did you mean {match}?)" for match in get_close_matches(flag, flags, 1, 0.8))


def _is_blank(node: Any) -> bool:
    """Whether a value was left out. Inside an object, an explicit `null` counts as a value."""
    if isinstance(node.value, list):
        inner = (pair[1] for pair in node.value if isinstance(pair, tuple))
        return any(_is_blank(each) for each in inner if each.value not in ("null", "~"))
    return bool(node.tag == _YAML_NULL)


def _text_of(node: Any) -> str:
    import yaml

    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return json.dumps(yaml.SafeLoader("").construct_document(node), default=str)
