"""The `tokenizer.json` that gives the same ids as llama.cpp gives with a GGUF file's vocabulary."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType

from remask.errors import ModelError

Json = dict[str, Any]

_SPACE = "\u2581"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+END|{_LEAD}{_UPPER}+{_LOWER}*END"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(numbers: str, signs: str = rf"{_SIGNS}[\r\n]*", letters: str = r"\p{L}") -> list[str]:
    return [f"{_ENDINGS}|{_LEAD}{letters}+|{numbers}|{signs}|{_BLANKS}"]


def _cased_words(ending: str, numbers: str) -> list[str]:
    return [rf"{_CASED.replace('END', ending)}|{numbers}|{_SIGNS}[\r\n/]*|{_BLANKS}"]


# These take a word that is in the vocabulary whole, and start with BOS unless the file says not to.
_LIKE_LLAMA_3 = "llama3 llama-v3 llama-bpe falcon3 lfm2"
_LIKE_TEKKEN = "tekken pixtral"
# The values of `tokenizer.ggml.pre`, and the expressions that split a text into words, in turn.
_SPLITS = {
    "default": [r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
    "gpt-2 phi-2 olmo mpt mellum granite-docling": [_GPT2],
    "smollm starcoder refact command-r": [_DIGIT, _GPT2],
    f"{_LIKE_LLAMA_3} dbrx smaug-bpe": _words(_DIGITS),
    "qwen2 deepseek-r1-qwen megrez": _words(_DIGIT),
    "qwen35": _words(_DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", r"[\p{L}\p{M}]"),
    "seed-coder": _words(_DIGIT, _SIGNS),
    "bailingmoe bailingmoe2 llada-moe": _words(_DIGIT),
    _LIKE_TEKKEN: _cased_words("", _DIGIT),
    "gpt-4o": _cased_words(f"{_ENDINGS}?", _DIGITS),
    "deepseek-coder": [
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        _DIGIT,
    ],
}
_PRE_TOKENIZERS = {name: splits for names, splits in _SPLITS.items() for name in names.split()}
# A file names few of the tokens that end an answer. llama.cpp knows the others by their spelling.
_STOP_TOKENS = """<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|endoftext|> <|end_of_text|>
<end_of_turn> <eos> <turn|> <|tool_response> <EOT> <\uff5cend\u2581of\u2581sentence\uff5c>
<|fim_pad|> <fim_pad> <|repo_name|> <reponame> <|file_sep|>"""
_NAMED_IDS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


class Tokenizer:
    """Making one checks the file's kind of tokenizer. Only `contents` takes time."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata, self._kind = metadata, metadata["tokenizer.ggml.model"]
        self._pre = self._get("pre") or "default"
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise ModelError(f"unsupported GGUF tokenizer {self._kind}: use gpt2, llama or gemma4")
        if self._kind == "gpt2" and self._pre not in _PRE_TOKENIZERS:
            known = ", ".join(_PRE_TOKENIZERS)
            raise ModelError(f"unsupported GGUF pre-tokenizer {self._pre}; Remask has {known}")
        self._tokens: list[str] = metadata["tokenizer.ggml.tokens"]
        self._types = self._get("token_type") or [TokenType.NORMAL] * len(self._tokens)

    def settings(self) -> Json:
        """Those of `tokenizer_config.json`."""
        ids = {name: self._get(f"{key}_token_id") for name, key in _NAMED_IDS.items()}
        known = range(len(self._tokens))
        keys = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        return {
            **{f"{name}_token": self._tokens[id_] for name, id_ in ids.items() if id_ in known},
            "chat_template": {name: self._metadata.get(key) for name, key in keys.items()},
        }

    def stop_ids(self) -> list[int]:
        spellings = set(_STOP_TOKENS.split())
        named = {self._get(f"{name}_token_id") for name in ("eos", "eot", "eom")}
        return [
            id_
            for id_, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            # In Gemma's vocabulary, </s> is a tag of HTML.
            if id_ in named or token in spellings or (token, kind) == ("</s>", TokenType.CONTROL)
        ]

    def contents(self) -> Json:
        """Those of `tokenizer.json`."""
        is_bytes, size = self._kind == "gpt2", len(self._tokens)
        while size and self._types[size - 1] == TokenType.UNUSED:  # these only pad the embedding
            size -= 1
        has_prefix = self._kind == "llama" and self._get("add_space_prefix", True)
        tokens = self._tokens[:size]
        if not (is_bytes or has_prefix):  # the converter spelt Gemma's runs of spaces as spaces
            tokens = [token.replace(" ", _SPACE) for token in tokens]
        is_whole = is_bytes and self._pre in f"{_LIKE_LLAMA_3} {_LIKE_TEKKEN}".split()
        model = {
            "type": "BPE",
            "vocab": (ids := {token: id_ for id_, token in enumerate(tokens)}),
            "merges": self._merges(tokens, ids),
            "byte_fallback": not is_bytes,
            "ignore_merges": is_whole,
        }
        bos = self._get("bos_token_id")
        adds_bos = self._get("add_bos_token", is_whole or not is_bytes) or self._kind == "gemma4"
        return {
            "version": "1.0",
            "added_tokens": self._added_tokens(tokens, not (is_bytes or has_prefix)),
            **(self._byte_steps() if is_bytes else _piece_steps(has_prefix)),
            "post_processor": _starting(tokens[bos], bos) if adds_bos and bos is not None else None,
            "model": model,
        }

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _merges(self, tokens: Sequence[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the token with the highest score."""
        if self._kind != "llama":
            pairs = ((each, each.index(" ", 1)) for each in self._get("merges", ()))
            return [(each[:at], each[at + 1 :]) for each, at in pairs]
        scores = self._metadata["tokenizer.ggml.scores"]
        # Among equal scores the leftmost pair wins, so the left piece grows first.
        ranked = sorted(
            (-scores[id_], -at, token)
            for id_, token in enumerate(tokens)
            if self._types[id_] == TokenType.NORMAL
            for at in range(1, len(token))
            if token[:at] in ids and token[at:] in ids
        )
        return [(token[:-at], token[-at:]) for _, at, token in ranked]

    def _added_tokens(self, tokens: Sequence[str], normalises_spaces: bool) -> list[Json]:
        stop_ids = set(self.stop_ids())
        # Phi-3's markers take the white space after them. llama.cpp too goes by the model's name.
        strips = bool(re.search("phi-?3", self._metadata.get("general.name", ""), re.IGNORECASE))
        return [
            {
                "id": id_,
                "content": token,
                "single_word": False,
                "lstrip": False,
                "rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                "normalized": normalises_spaces and not token.strip(_SPACE),
                "special": self._types[id_] != TokenType.USER_DEFINED or id_ in stop_ids,
            }
            for id_, token in enumerate(tokens)
            if self._types[id_] in _ADDED or id_ in stop_ids
        ]

    def _byte_steps(self) -> Json:
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        to_bytes["use_regex"] = False
        splits = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in _PRE_TOKENIZERS[self._pre]
        ]
        return {
            "normalizer": {"type": "NFC"} if self._get("normalizer.nfc") else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "decoder": to_bytes,
        }


def _piece_steps(has_prefix: bool) -> Json:
    def replacing(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers = [replacing(" ", _SPACE)]
    decoders = [replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if has_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _starting(token: str, id_: int) -> Json:
    """The post-processor that puts a token before the text."""
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [id_], "tokens": [token]}},
    }
