"""The API keys that a server asks for."""

import argparse
import re
from pathlib import Path

from remask.bundle.files import read_text
from remask.serving.access import listed
from remask.serving.installation import ServerError

_COMMENT = re.compile(r"(^|\s)#.*")
_NOT_OF_ONE_KEY = re.compile(r"""[^!-~]|[,;"']""")


def server_keys(arguments: argparse.Namespace) -> list[str]:
    keys = [key.strip() for key in arguments.api_key or ()]
    if not all(keys):
        raise ServerError("--api-key is empty")
    if arguments.api_key_file:
        keys += _read_keys(arguments.api_key_file)
    # A server that takes over vLLM's or llama-server's environment must not come up open.
    keys = keys or listed("VLLM_API_KEY") or listed("LLAMA_API_KEY")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise ServerError("an API key has a character that a header can't carry: use ASCII")
    return list(dict.fromkeys(keys))


def _read_keys(path: Path) -> list[str]:
    """A line that could be more than a key is refused: a word of it must not open the server."""
    keys = []
    for number, line in enumerate(read_text(path.expanduser()).split("\n"), 1):
        if _NOT_OF_ONE_KEY.search(key := _COMMENT.sub("", line).strip()):
            raise ServerError(
                f"--api-key-file {path}, line {number}: a line holds one key in ASCII, with no "
                "space, comma, semicolon or quote. A comment starts with #"
            )
        if key:
            keys.append(key)
    if not keys:
        raise ServerError(f"--api-key-file {path} has no key")
    return keys
