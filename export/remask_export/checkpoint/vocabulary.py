"""A checkpoint's tokenizer, chat template, and mask and stop ids.

The tokenizer is edited as JSON, and never saved by the library: `tokenizers` 1 writes a format that
neither llguidance nor `tokenizers` 0.x reads, and a bundle must open with either release.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from remask.bundle.bundle import Vocabulary
from remask.bundle.files import read_json, read_text
from remask.errors import ModelError
from remask.models.families import Family
from remask.text.encoder import Encoder
from remask_export.checkpoint.detect import Recognised

_NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "pad", "unk", "mask", "sep", "cls")]
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Token = dict[str, Any]  # an entry of `added_tokens`, without its id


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
    tokenizer: "TokenizerFile",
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


def _ids(tokenizer: "TokenizerFile", *spellings: str) -> list[int]:
    return [id_ for id_ in map(tokenizer.token_to_id, spellings) if id_ is not None]


def _spelling(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


class TokenizerFile:
    """The contents of a `tokenizer.json`, to which tokens can be added."""

    def __init__(self, contents: Mapping[str, Any]) -> None:
        self._contents = {**contents, "truncation": None, "padding": None}
        encoder = Encoder(json.dumps(self._contents))
        self._ids = encoder.vocab()
        self._added = {
            id_: _token(token.content, **{flag: getattr(token, flag) for flag in _TOKEN_FLAGS})
            for id_, token in encoder.added_tokens().items()
        }

    def token_to_id(self, spelling: str) -> int | None:
        return self._ids.get(spelling)

    def add(self, id_: int, token: Token) -> None:
        """Add tokens in the order of their ids. An id that has an added token keeps it."""
        if id_ in self._added:
            return
        # The library numbers new tokens in order, so a gap in the ids needs filling.
        for unused in range(len(self._ids), id_):
            self.add(unused, _token(f"<|unused_{unused}|>", special=True))
        if self._ids.setdefault(token["content"], len(self._ids)) != id_:
            raise ModelError(f"the tokenizer's files disagree on the id of {token['content']}")
        self._added[id_] = token

    def make_special(self, id_: int) -> None:
        """A token of the model's own vocabulary is left as it is."""
        if id_ in self._added:
            self._added[id_] = _token(self._added[id_]["content"], special=True)

    def to_str(self) -> str:
        added = [{"id": id_, **token} for id_, token in sorted(self._added.items())]
        contents = self._contents | {"added_tokens": added}
        return json.dumps(contents, ensure_ascii=False, separators=(",", ":"))


def read_tokenizer(folder: Path, settings: Mapping[str, Any]) -> TokenizerFile:
    """`settings` are those of `tokenizer_config.json`, which can list more added tokens."""
    added = _added_tokens(folder, settings)
    is_whole = (folder / "tokenizer.json").exists() or not (folder / "vocab.json").exists()
    path = folder / ("tokenizer.json" if is_whole else "vocab.json")
    try:
        if is_whole:
            tokenizer = TokenizerFile(json.loads(read_text(path)))
        else:
            tokenizer = TokenizerFile(_build_bpe(folder, str(settings.get("tokenizer_class"))))
    except ModelError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{path} is damaged: {error}") from None
    for id_, token in sorted(added.items()):
        tokenizer.add(id_, token)
    return tokenizer


def _token(content: str, **flags: bool) -> Token:
    defaults = dict.fromkeys(_TOKEN_FLAGS, False) | {"normalized": not flags.get("special")}
    return {"content": content, **defaults, **flags}


def _added_tokens(folder: Path, settings: Mapping[str, Any]) -> dict[int, Token]:
    """Where the two files spell an id differently, `tokenizer_config.json` wins."""
    specials = json.dumps([value for key, value in settings.items() if "_token" in key])
    added = {
        id_: _token(text, special=json.dumps(text) in specials, normalized=False)
        for text, id_ in read_json(folder / "added_tokens.json", required=False).items()
    }
    for id_, token in (settings.get("added_tokens_decoder") or {}).items():
        flags = {flag: bool(token[flag]) for flag in _TOKEN_FLAGS if flag in token}
        added[int(id_)] = _token(token["content"], **flags)
    return added


def _build_bpe(folder: Path, kind: str) -> dict[str, Any]:
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    contents: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": to_bytes | {"use_regex": True},
        "post_processor": None,
        "decoder": to_bytes | {"use_regex": True},
        "model": {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges},
    }
    if kind.startswith("GPT2"):
        return contents
    # Qwen2's, which Dream's own class repeats.
    words = {"pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
    steps = [{"type": "Split", **words}, to_bytes | {"use_regex": False}]
    return contents | {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }
