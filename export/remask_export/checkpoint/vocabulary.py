"""A checkpoint's tokenizer, chat template, and mask and stop ids."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from remask.bundle.bundle import Vocabulary
from remask.bundle.files import read_json, read_text
from remask.errors import ModelError
from remask.models.families import Family
from remask_export.checkpoint.detect import Recognised
from remask_export.checkpoint.tokenizer import TokenizerFile, read_tokenizer

_NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "pad", "unk", "mask", "sep", "cls")]


def read_vocabulary(folder: Path, recognised: Recognised) -> Vocabulary:
    family, architecture, config = recognised
    settings = {
        **read_json(folder / "special_tokens_map.json", required=False),
        **read_json(folder / "tokenizer_config.json", required=False),
    }
    tokenizer = read_tokenizer(folder, settings)
    named = {name: _spelling(settings[name]) for name in _NAMED_TOKENS if settings.get(name)}

    # The id that ends a turn is often in just one of these places.
    stop_ids = _as_list(config.get("eos_token_id"))
    stop_ids += _ids(tokenizer, named.get("eos_token", ""), *family.stop_tokens)
    if family.trusts_generation_config:
        generation = read_json(folder / "generation_config.json", required=False)
        stop_ids += _as_list(generation.get("eos_token_id"))

    mask_id = None
    if family.has_mask:
        mask_id = _find_mask(tokenizer, family, config, named, architecture.vocab)
    templates = _read_templates(folder, settings)
    return Vocabulary(
        tokenizer.to_str(),
        templates.get("default") or templates.get("tool_use"),
        {**named, **family.template_options},
        sorted(set(stop_ids)),
        mask_id,
        templates.get("tool_use"),
    )


def _find_mask(
    tokenizer: TokenizerFile,
    family: Family,
    config: Mapping[str, Any],
    named: Mapping[str, str],
    vocab: int,
) -> int:
    """The mask also becomes a special token, so that its spelling in a message stays text."""
    candidates = [
        *_as_list(config.get("mask_token_id")),
        *_ids(tokenizer, *family.mask_tokens),
        *_as_list(family.decoding.mask_id),
        *_ids(tokenizer, named.get("mask_token", "")),
    ]
    if not candidates or not 0 <= candidates[0] < vocab:
        raise ModelError(f"found no mask token for {family.name}: set mask_token_id in config.json")
    tokenizer.make_special(candidates[0])
    return candidates[0]


def _read_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name. Jinja files win over `tokenizer_config.json`, and that over `chat_template.json`."""
    stored = settings.get("chat_template")
    stored = stored or read_json(folder / "chat_template.json", required=False).get("chat_template")
    try:
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
    except (KeyError, TypeError):
        raise ModelError(f"{folder}: each chat_template needs a name and a template") from None
    templates = stored if isinstance(stored, dict) else {"default": stored} if stored else {}
    if (folder / "chat_template.jinja").exists():
        templates = {"default": read_text(folder / "chat_template.jinja")}
    more = sorted(folder.glob("additional_chat_templates/*.jinja"))
    return templates | {path.stem: read_text(path) for path in more}


def _ids(tokenizer: TokenizerFile, *spellings: str) -> list[int]:
    return [id_ for id_ in map(tokenizer.token_to_id, spellings) if id_ is not None]


def _spelling(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
