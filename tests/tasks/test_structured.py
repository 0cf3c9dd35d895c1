"""Grammars hold whatever the weights are, so random models are the hardest case."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from remask import Engine
from remask.loading.models import prepare_bundle
from remask.models.families import FAMILIES
from remask.tasks import PromptBuilder, prepare
from remask.text.grammar import grammars
from remask_client import InvalidRequest, Reply, Request
from tests import tiny
from tests.goldens import GOLDENS, ROOT
from tests.probe import start_together

STRATEGIES = [(f.name, s) for f in FAMILIES if f.name in GOLDENS for s in f.decoding.strategies]
SCHEMA = {
    "type": "object",
    "properties": {
        "城市": {"enum": ["北京", "🙂", "Oslo"]},
        "count": {"type": "integer", "minimum": 3, "maximum": 999},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 2},
    },
    "required": ["城市", "count", "tags"],
}
ASK = [{"role": "user", "content": "Hi"}]


def check_all_kinds(engine, **options):
    for seed in range(3):
        common = {"seed": seed, "temperature": seed / 2, "max_tokens": 150, **options}
        reply = engine.generate("Hi", json_schema=SCHEMA, stop=['"'], **common)
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        # Random weights never follow the grammar, so a decoder that revises takes more passes.
        revises = options.get("strategy") in ("entropy_bound", "threshold_edit")
        assert reply.tokens_per_pass > (0.3 if revises else 1)
        assert re.fullmatch(
            r"\d{3}-[a-fé]{2,4}", engine.generate("Hi", regex=r"\d{3}-[a-fé]{2,4}", **common).text
        )
        assert engine.generate("Hi", choices=["是", "no", "no!"], **common).text in "是 no!"


@pytest.mark.parametrize(("family", "strategy"), STRATEGIES)
def test_every_strategy_of_every_family_keeps_to_a_grammar(probed, family, strategy):
    check_all_kinds(
        probed(prepare_bundle(ROOT / family))[0], strategy=strategy, remask_threshold=0.5
    )


@pytest.mark.parametrize("strategy", ["self_speculation", "autoregressive", "threshold"])
def test_an_adapted_model_keeps_to_a_grammar(engine, strategy):
    check_all_kinds(engine, strategy=strategy, threshold=0.01)


@pytest.mark.parametrize("family", ["nemotron", "llada"])
def test_sampling_on_a_device_keeps_to_a_grammar(family):
    with Engine.load(ROOT / family, runtime="torch", device="cpu", threads=1) as engine:
        check_all_kinds(engine, top_k=5, top_p=0.9)


def test_verified_text_under_a_grammar_is_that_of_autoregressive_at_any_load(probed):
    engine, _ = probed()
    requests = [
        {"prompt": "Hi", "json_schema": SCHEMA, "seed": seed, "temperature": 1} for seed in range(8)
    ]
    replies = list(map(Reply.join, start_together(engine, requests)))
    for request, reply in zip(requests, replies, strict=True):
        assert reply.text == engine.generate(strategy="autoregressive", **request).text


@pytest.mark.parametrize("length", [30, 700])
def test_forced_text_costs_no_pass_of_its_own(engine, length):
    reply = engine.generate("Hi", regex=f"[ab]x{{{length}}}[ab]", max_tokens=800, width=1)
    assert (reply.completion_tokens, reply.passes) == (length + 2, 2)


def test_an_answer_that_is_cut_off_says_so(engine):
    reply = engine.generate("Hi", json_schema=SCHEMA, max_tokens=5)
    assert (reply.finish_reason, reply.completion_tokens) == ("length", 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"$ref": "other.json"}}, "unsupported json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "unsupported"),
        ({"json_schema": {"type": "thing"}}, "thing"),
        ({"regex": "("}, "unsupported regex"),
        ({"regex": "a", "choices": ["a"]}, "at most one"),
    ],
)
def test_what_cant_be_enforced_is_refused_before_any_pass(probed, options, message):
    engine, runtime = probed()
    with pytest.raises(InvalidRequest, match=message):
        engine.generate(messages=ASK, **options)
    assert not runtime.batches


def test_integers_beyond_a_floats_digits_are_never_rounded(engine):
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    jsonschema.validate(json.loads(engine.generate("Hi", json_schema=int64).text), int64)
    for key, value in (("const", {"id": 2**53 + 1}), ("enum", [1, -(2**60) - 1])):
        with pytest.raises(InvalidRequest, match=key):
            engine.generate("Hi", json_schema={key: value})
        with pytest.raises(InvalidRequest, match=key):
            engine.generate("Hi", json_schema={"$ref": "#/parts/a", "parts": {"a": {key: value}}})


def test_others_are_answered_while_a_grammar_compiles(engine, monkeypatch):
    began, may_end, fit = threading.Event(), threading.Event(), grammars.json_rule
    monkeypatch.setattr(grammars, "json_rule", lambda s: (began.set(), may_end.wait(60), fit(s))[2])
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(engine.generate, "Hi", json_schema=SCHEMA)
        assert began.wait(60)
        assert engine.generate([1, 2], max_tokens=3).completion_tokens == 3
        may_end.set()
        assert slow.result().finish_reason == "stop"


@pytest.mark.parametrize(
    ("start", "period", "prompt", "ruled_out"),
    [
        ('"', "ab/", "", "a"),
        ("[1", "0", "", "0"),
        ("[", '"a", ', "", ","),
        ("[", "0, ", "", None),
        ('"', "ab/", "copy ab/ab/ab/", None),
    ],
)
def test_a_loop_is_left_unless_it_could_be_meant(engine, start, period, prompt, ruled_out):
    request = Request(prompt=f"{prompt}:", json_schema={})
    constraint = prepare(request, PromptBuilder(engine.bundle, engine.tokenizer, 1024)).constraint
    following = None
    for char in start + period * 60:
        (token,) = engine.tokenizer.encode_literal(char)
        if not constraint.allows(token):
            following = char
            break
        constraint.advance(token)
    assert following == ruled_out


@pytest.mark.parametrize("strategy", ["self_speculation", "autoregressive"])
def test_a_grammar_spells_special_tokens_as_text(engine, strategy):
    value = {"end": "<|end|>", "both": "a<|start|><|end|>"}
    reply = engine.generate("Hi", json_schema={"const": value}, strategy=strategy)
    assert (json.loads(reply.text), reply.finish_reason) == (value, "stop")
    assert engine.generate("Hi", regex=r"[ab]<\|end\|>", strategy=strategy).text[1:] == "<|end|>"


LIKES_O = {tiny.byte_tokenizer().token_to_id("o"): 50}
PIER = {"properties": {"pier": {"const": 4}, "open": {"const": True}}, "required": ["pier", "open"]}


@pytest.mark.parametrize(
    ("options", "prefill", "rest"),
    [
        ({"json_schema": PIER}, '{"pier": 4,', ' "open": true}'),
        ({"json_schema": PIER}, '{\n  "pier":4,\n  "op', 'en": true}'),
        ({"json_schema": PIER}, 'See [1]:\n```json\n{"pier":', ' 4, "open": true}'),
        ({"json_schema": PIER}, "Here it is:", '{"pier": 4, "open": true}'),
        ({"json_schema": PIER}, '{"pier": 4, "open": true}', ""),
        ({"json_schema": PIER}, "Well :-[ so", '{"pier": 4, "open": true}'),
        ({"json_schema": {"const": ["é", 1]}}, '["\\u00e9",', " 1]"),
        ({"regex": "ok|Say:"}, "Say:", "ok"),
        ({"regex": "555-0100"}, "555-", "0100"),
        ({"choices": ["yes"]}, "My answer:", "yes"),
    ],
)
def test_a_grammar_goes_on_from_a_prefill(engine, options, prefill, rest):
    chat = [*ASK, {"role": "assistant", "content": prefill}]
    assert engine.generate(messages=chat, logit_bias=LIKES_O, **options).text == rest


def test_a_prefill_that_the_schema_rules_out_is_refused(engine):
    chat = [*ASK, {"role": "assistant", "content": '{"pier": 5,'}]
    with pytest.raises(InvalidRequest, match="json_schema can't continue"):
        engine.generate(messages=chat, json_schema=PIER)


@pytest.mark.parametrize("pattern", ["^deck$", "^(deck|hull)$", "^d[e]ck$"])
def test_a_pattern_that_only_listed_keys_match_is_no_dead_end(engine, pattern):
    schema = {
        "properties": {"deck": {"type": "integer"}, "hull": {"type": "integer", "const": 3}},
        "patternProperties": {pattern: {"minimum": 3, "maximum": 4}},
        "required": ["deck", "hull"],
        "additionalProperties": False,
    }
    for seed in range(8):
        reply = engine.generate("Hi", json_schema=schema, seed=seed, temperature=50)
        jsonschema.validate(json.loads(reply.text), schema)
