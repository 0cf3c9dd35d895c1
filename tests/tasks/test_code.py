"""Fill in the middle, predictions, next edit and apply."""

import random

import pytest
from tokenizers import Tokenizer

from remask.loading.models import prepare_bundle
from remask.tasks import PromptBuilder
from remask.tasks.edit import prepare_edit
from remask.tasks.fim import Insertion
from remask_client import Request
from tests import tiny
from tests.goldens import GOLDENS, ROOT
from tests.tasks.templates import user


@pytest.mark.parametrize(
    ("prefix", "written", "suffix", "insertion"),
    [
        ("def f():\n    ", "x = 1\n    return x\n", "\n    return x\n", "x = 1"),
        ("def f():\n", "    x = 1\n    return x\n", "    return x\n", "    x = 1\n"),
        ("x = ", "1\n```\nThis sets x.", "", "1\n"),
        ("print(", "len(a))\nmore()", ")\n", "len(a)"),
        ("if (a", " > 1) {\n  b();", ") {\n}", " > 1"),
        ("f() {\n  ", "if (a) {\n    b();\n  }\n}\n", "\n}\n", "if (a) {\n    b();\n  }"),
        ("a\r\n", "b = '你好'\r\nlast_line()\r\n", "\r\nlast_line()\r\n", "b = '你好'"),
        ("[\r\n", "1,\n2,\r\n3,\n]\n", "]\r\n", "1,\r\n2,\r\n3,\r\n"),
        ("a = 1\n", "return total\n", "return total\n", ""),
        ("a\n", "b\nsecond_line()\n", "first_line()\nsecond_line()\n", "b\n"),
    ],
)
def test_only_the_insertion_comes_back_however_it_is_cut(prefix, written, suffix, insertion):
    for seed in range(len(written)):
        cuts = sorted(random.Random(seed).sample(range(len(written)), seed))
        stage = Insertion(prefix, suffix)
        text = "".join(
            stage.push(written[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)
        )
        assert text + ("" if stage.stopped else stage.flush(False)) == insertion


def test_full_attention_fills_masks_in_place(probed):
    engine, runtime = probed(prepare_bundle(ROOT / "dream"))
    engine.generate("ab", suffix="yz", task="fim", max_tokens=5)
    encode, masks = engine.tokenizer.encode_suffix, [GOLDENS["dream"]["mask_id"]] * 5
    batch = runtime.batches[0]
    assert batch.input_ids[batch.positions.argsort()].tolist()[-9:] == [
        *encode("ab"),
        *masks,
        *encode("yz"),
    ]


def test_a_model_with_fim_tokens_is_given_them(probed, tmp_path):
    path = str(tiny.write_checkpoint(tmp_path, vocab_size=261) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save(path)
    engine, runtime = probed(prepare_bundle(tmp_path))
    engine.generate("ab", suffix="yz", max_tokens=1)
    fed = tokenizer.decode(runtime.batches[0].input_ids.tolist(), skip_special_tokens=False)
    assert fed == "<|fim_prefix|>ab<|fim_suffix|>yz<|fim_middle|>"


def test_a_file_too_long_is_trimmed_and_stays_cached_while_typing(probed):
    engine, _ = probed(max_context=512)
    code = "".join(f"x{n} = {n}\n" for n in range(5000))
    replies = [
        engine.generate(code + "total"[:n], suffix=f"\n{code}", task="fim", max_tokens=4)
        for n in range(1, 6)
    ]
    assert "prompt's start was left out" in replies[0].warning
    assert "suffix's end" in engine.generate("x", suffix=code, task="fim", max_tokens=1).warning
    assert not engine.generate("x", suffix="y", task="fim", max_tokens=1).warning
    edit = user(f"{code}<|code_to_edit|>x<|/code_to_edit|>")
    assert "left out" in engine.generate(messages=edit, task="edit", max_tokens=1).warning
    assert sum(reply.prompt_tokens - reply.cached_tokens < 8 for reply in replies) >= 3


def test_a_prediction_saves_passes_is_picked_up_again_and_changes_no_text(default_engine):
    ask = {"messages": user("Write a Python class for a stack."), "max_tokens": 120}
    plain = default_engine.generate(strategy="autoregressive", **ask)
    lines = plain.text.split("\n")
    lines[len(lines) // 3] = "    something = else_entirely()"
    del lines[2 * len(lines) // 3]
    predicted = default_engine.generate(prediction="\n".join(lines), width=32, **ask)
    assert predicted.token_ids == plain.token_ids
    assert predicted.tokens_per_pass > 7
    wrong = default_engine.generate(prediction="lorem ipsum " * 50, **ask | {"max_tokens": 20})
    assert wrong.token_ids == plain.token_ids[:20]


@pytest.mark.parametrize("family", GOLDENS)
def test_every_family_takes_the_code_tasks(probed, family):
    engine, _ = probed(prepare_bundle(ROOT / family))
    assert "```" not in engine.generate("x = ", suffix="\ny = 2", task="fim", max_tokens=9).text
    edit = "<|code_to_edit|>\r\n\tx = <|cursor|>1\r\n\ty\r\n<|/code_to_edit|>"
    reply = engine.generate(messages=user(edit), task="edit", max_tokens=2)
    assert reply.text == "```\n\tx = 1\r\n\ty\n```"  # an answer that is cut off is no edit


@pytest.mark.parametrize(
    ("written", "region"),
    [
        (
            "total = price * count\nshow(total, unit)\n```",
            "total = price * count\r\nshow(total, unit)",
        ),
        (
            "total = price * count\nshow(total)\nsave()\nmore()",
            "total = price * count\r\nshow(total)",
        ),
        ("I can't help.\n```", "t = price * count\r\nshow(t, x)"),
    ],
)
def test_an_edit_keeps_line_ends_and_stays_in_its_region(engine, written, region):
    old = "t = price * count\r\nshow(t, x)"
    edit = f"start()\r\n<|code_to_edit|>\r\n{old}<|cursor|>\r\n<|/code_to_edit|>\r\nsave()\r\n"
    model = PromptBuilder(engine.bundle, engine.tokenizer, 1024)
    parser = prepare_edit(Request(messages=user(edit), task="edit"), model).parser
    parser.add_answer(engine.tokenizer.encode_literal(written))
    parser.close(was_cut=False)
    assert parser.text == f"```\n{region}\n```"


def apply(engine, original, snippet):
    text = (
        f"<|original_code|>\n{original}\n<|/original_code|>\n\n"
        f"<|update_snippet|>\n{snippet}\n<|/update_snippet|>"
    )
    return engine.generate(messages=user(text), task="apply")


def test_a_clear_update_needs_no_model_and_keeps_every_other_byte(probed):
    engine, runtime = probed(max_context=64)
    head = "".join(f"v{n} = {n} \r\n" for n in range(999))
    original = head + "def f():\r\n\ta = 1\r\n\treturn a\r\nend"
    snippet = "// ... existing code ...\na = 1\nb = 2\nreturn a\n// ... existing code ..."
    assert apply(engine, original, snippet).text == original.replace("\tret", "\tb = 2\r\n\tret")
    assert not runtime.batches


def test_the_model_chooses_among_tied_places(probed):
    engine, runtime = probed()
    original = "a()\nb()\nmiddle()\na()\nb()"
    reply = apply(
        engine, original, "# ... existing code ...\na()\nnew()\nb()\n# ... existing code ..."
    )
    assert reply.text in (
        "a()\nnew()\nb()\nmiddle()\na()\nb()",
        "a()\nb()\nmiddle()\na()\nnew()\nb()",
    )
    assert runtime.batches
    assert "the model chose" in reply.warning
