"""A checkpoint's tokenizer, chat template and stop ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from remask_export.errors import ModelError
from remask_export.files import read_json, read_text

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str
    chat_template: str | None
    named_tokens: dict[str, str]  # what a template knows as `bos_token` and so on
    stop_ids: list[int]

    @classmethod
    def from_checkpoint(cls, folder: Path, config: Mapping[str, Any]) -> "Vocabulary":
        settings = {
            **read_json(folder / "special_tokens_map.json", required=False),
            **read_json(folder / "tokenizer_config.json", required=False),
        }
        tokenizer = _read_tokenizer(folder)
        named = {name: _spelling(settings[name]) for name in _NAMED_TOKENS if settings.get(name)}
        # The id that ends a turn is often in just one of these three places.
        generation = read_json(folder / "generation_config.json", required=False)
        stop_ids = {
            *_as_list(config.get("eos_token_id")),
            *_as_list(generation.get("eos_token_id")),
            *_as_list(tokenizer.token_to_id(named.get("eos_token", ""))),
        }
        return cls(tokenizer.to_str(), _read_template(folder, settings), named, sorted(stop_ids))


def _read_tokenizer(folder: Path) -> Tokenizer:
    text = read_text(folder / "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{folder / 'tokenizer.json'} is damaged: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def _spelling(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids
