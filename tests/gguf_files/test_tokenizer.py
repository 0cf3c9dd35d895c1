"""Tokenizers, templates and stop ids. The expected ids are those that llama-tokenize prints."""

import pytest
from gguf import TokenType

from remask.text.tokenizer import Tokenizer
from remask_export.checkpoint.checkpoint import Checkpoint
from tests.gguf_files.files import rewrite

PIECES = ["▁", "a", "b", "c", "bc", "ab", "▁a", "▁▁"]  # from the id 260, by falling score
PIECE_KEYS = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", "<tag>", *(f"<0x{n:02X}>" for n in range(256)), *PIECES],
    "token_type": [2, 3, 3, 4] + [TokenType.BYTE.value] * 256 + [1] * len(PIECES),
    "scores": [-float(n) for n in range(268)],
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WORDS = [*"1234Ġab'S", "12", "34", "123", "1234", "Ġa", "Ġab", "'S", "<|im_end|>", "<x>", "[PAD]"]
WORD_KEYS = {
    "tokens": WORDS,
    "token_type": [1] * 16 + [3, 3, 5],
    "merges": ["1 2", "12 3", "3 4", "123 4", "Ġ a", "' S"],
    "bos_token_id": 17,
    "eos_token_id": 17,
}


def vocabulary_of(folder, own, **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | keys
    return Checkpoint.open(rewrite(folder / "m.gguf", keys=keys)).vocabulary


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({}, "abc", "<s> ▁a bc"),
        ({}, "ab</s>é<tag>c", "<s> ▁ ab </s> ▁ <0xC3> <0xA9> <tag> ▁ c"),
        ({"add_space_prefix": False, "add_bos_token": False}, "abc   b", "a bc ▁▁ ▁ b"),
    ],
)
def test_pieces_join_by_their_scores(tmp_path, settings, text, expected):
    tokenizer = Tokenizer(vocabulary_of(tmp_path, PIECE_KEYS | settings))
    assert " ".join(PIECE_KEYS["tokens"][id_] for id_ in tokenizer.encode(text)) == expected
    assert tokenizer.decode(tokenizer.encode("a  é🫠")) == "a  é🫠"


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 Ġa b ' S"),
        ("smollm", "1 2 3 4 Ġa b ' S"),
        ("qwen2", "1 2 3 4 Ġa b 'S"),
        ("llama-bpe", "<x> 123 4 Ġab 'S"),
        ("tekken", "<x> 1 2 3 4 Ġab 'S"),
        ("gpt-4o", "123 4 Ġa b 'S"),
        (None, "123 4 Ġa b ' S"),
    ],
)
def test_the_file_names_its_pre_tokenizer(tmp_path, pre, expected):
    tokenizer = Tokenizer(vocabulary_of(tmp_path, WORD_KEYS | {"pre": pre}))
    assert " ".join(WORDS[id_] for id_ in tokenizer.encode("1234 ab'S")) == expected


def test_the_templates_and_every_stop_id_come_from_the_file(tmp_path):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}<|im_end|>",
        "tokenizer.chat_template.tool_use": "with tools",
    }
    vocabulary = vocabulary_of(tmp_path, WORD_KEYS | {"eom_token_id": 8}, **templates)
    assert (vocabulary.stop_ids, vocabulary.tool_template) == ([8, 16, 17], "with tools")
    assert Tokenizer(vocabulary).encode_chat([{"role": "user", "content": "12"}]) == [17, 9, 16]
