"""A grammar that would crash the process, or run away, costs only its own request."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from remask.text import cache as result_cache
from remask.text.cache import ResultCache
from remask.text.grammar import compiler, sandbox
from remask_client import InternalError, InvalidRequest


def chain(links, link=lambda reference: reference):
    references = [{"$ref": f"#/$defs/d{n}"} for n in range(links + 1)]
    definitions = {f"d{n}": link(references[n + 1]) for n in range(links)}
    return references[0] | {"$defs": definitions | {f"d{links}": {"type": "boolean"}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": chain(5000)}, "nested too deeply"),
        ({"json_schema": chain(3000, lambda r: {"allOf": [r]})}, "nested too deeply"),
        ({"regex": "[a-z]{40}#" + "a?" * 30_000}, "up to 4000"),
        ({"json_schema": {"type": "string", "pattern": "(a|)" * 5000}}, "up to 4000"),
    ],
)
def test_it_is_refused_and_the_next_one_is_answered(engine, options, message):
    with pytest.raises(InvalidRequest, match=message):
        engine.generate(messages=[{"role": "user", "content": "Hi"}], **options)
    assert engine.generate("Hi", json_schema=chain(200)).text in ("true", "false")


@pytest.mark.parametrize(("limit", "value"), [("MOST_SECONDS", 0.02), ("MOST_MB", 1)])
def test_a_runaway_is_stopped_and_leaves_no_process(engine, monkeypatch, limit, value):
    engine.generate("Hi", regex="a")
    before = set(psutil.Process().children())
    monkeypatch.setattr(sandbox, limit, value)
    keys = {f"key{n}": {"type": "string"} for n in range(4000)}
    with pytest.raises(InvalidRequest, match="compiling it takes more than"):
        engine.generate("Hi", json_schema={"properties": keys})
    assert set(psutil.Process().children()) < before


def test_many_small_compilations_share_one_limit(engine, monkeypatch):
    monkeypatch.setattr(compiler, "MOST_SECONDS", 0.05)
    keys = [f"k{n}" for n in range(300)]
    schema = {
        "properties": dict.fromkeys(keys, True),
        "patternProperties": dict.fromkeys(keys, True),
    }
    with pytest.raises(InvalidRequest, match="compiling it takes more than"):
        engine.generate("Hi", json_schema=schema)


def test_requests_with_one_grammar_compile_it_once_and_follow_it_apart(engine, monkeypatch):
    tried = []
    monkeypatch.setattr(compiler, "try_compiling", tried.append)
    options = {"regex": "[a-z]{9}", "temperature": 50}
    with ThreadPoolExecutor(8) as pool:
        texts = set(
            pool.map(lambda seed: engine.generate("Hi", seed=seed, **options).text, range(8))
        )
    assert (len(tried), len(texts), set(map(len, texts))) == (1, 8, {9})


def test_the_cache_keeps_refusals_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(result_cache, "_MOST_ENTRIES", 2)
    cache, made = ResultCache(), []

    def refuse():
        made.append("no")
        raise InvalidRequest("no")

    for key in "abacb":
        assert cache.get(key, lambda key=key: made.append(key) or [key]) == [key]
    for _ in range(2):
        with pytest.raises(InvalidRequest, match="no"):
            cache.get("x", refuse)
    assert made == ["a", "b", "c", "b", "no"]


@pytest.mark.parametrize("kills", [1, 2])
def test_a_killed_worker_is_not_the_grammars_fault(engine, monkeypatch, kills):
    compile_, left = sandbox._Child.compile, iter(range(kills))

    def killed_first(child, lark):
        if next(left, None) is not None:
            child._process.kill()
        compile_(child, lark)

    monkeypatch.setattr(sandbox._Child, "compile", killed_first)
    if kills == 2:
        with pytest.raises(InternalError, match="was killed"):
            engine.generate("Hi", regex=f"x{kills}")
    assert engine.generate("Hi", regex=f"x{kills}").text == f"x{kills}"
