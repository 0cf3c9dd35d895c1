"""Reads a checkpoint's tokenizer, or builds it from `vocab.json` and `merges.txt`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from remask_export.errors import ModelError
from remask_export.files import read_json, read_text

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Path, settings: Mapping[str, Any]) -> Tokenizer:
    """`settings` are those of `tokenizer_config.json`, which can list more added tokens."""
    added = _added_tokens(folder, settings)
    is_whole = (folder / "tokenizer.json").exists() or not (folder / "vocab.json").exists()
    path = folder / ("tokenizer.json" if is_whole else "vocab.json")
    try:
        if is_whole:
            tokenizer = Tokenizer.from_str(read_text(path))
        else:
            tokenizer = _build_bpe(folder, str(settings.get("tokenizer_class")))
        tokenizer = _with_tokens(tokenizer, added)
    except ModelError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{path} is damaged: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _added_tokens(folder: Path, settings: Mapping[str, Any]) -> dict[int, AddedToken]:
    """Where the two files spell an id differently, `tokenizer_config.json` wins."""
    specials = json.dumps([value for key, value in settings.items() if "_token" in key])
    added = {
        id_: AddedToken(text, special=json.dumps(text) in specials, normalized=False)
        for text, id_ in read_json(folder / "added_tokens.json", required=False).items()
    }
    for id_, token in (settings.get("added_tokens_decoder") or {}).items():
        flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        added[int(id_)] = AddedToken(token["content"], **flags)
    return added


def _with_tokens(tokenizer: Tokenizer, added: Mapping[int, AddedToken]) -> Tokenizer:
    known = tokenizer.get_added_tokens_decoder()
    for id_, token in sorted(added.items()):
        if id_ in known:
            continue
        # The library numbers new tokens in order, so a gap in the ids needs filling.
        gap = range(tokenizer.get_vocab_size(), id_)
        tokenizer.add_special_tokens([f"<|unused_{unused}|>" for unused in gap])
        (tokenizer.add_special_tokens if token.special else tokenizer.add_tokens)([token])
        if tokenizer.token_to_id(token.content) != id_:
            raise ModelError(f"the tokenizer's files disagree on the id of {token.content}")
    return tokenizer


def _build_bpe(folder: Path, kind: str) -> Tokenizer:
    lines = read_text(folder / "merges.txt").split("\n")
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]
    tokenizer = Tokenizer(models.BPE(read_json(folder / "vocab.json"), merges))
    tokenizer.decoder = decoders.ByteLevel()
    if kind.startswith("GPT2"):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # Qwen2's, which Dream's own class repeats
        words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    return tokenizer
