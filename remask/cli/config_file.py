"""A server's flags from the places besides its command line: a YAML file, and variables."""

import argparse
import json
import os
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from remask.config import BOOLEAN
from remask.serving.access import listed

_PREFIX = "REMASK_"
_LISTS = {"REMASK_API_KEYS": "--api-key", "REMASK_CORS_ORIGINS": "--cors-origin"}
_FOR_EVERY_COMMAND = ("REMASK_HOME", "REMASK_CFLAGS", "REMASK_API_KEY")
_NOT_SETTINGS = ("--help", "--config")
_YAML_NULL = "tag:yaml.org,2002:null"

Flags = Mapping[str, argparse.Action]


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
