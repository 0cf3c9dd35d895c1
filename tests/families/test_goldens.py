import pytest

from remask.models.families import FAMILIES
from remask_client import Client, Reply
from tests.goldens import CAUSAL, DENSE, GOLDENS, ROOT, expected_of, request_of, result_of
from tests.probe import most_sequences, start_together
from tests.servers import serving

each_family = pytest.mark.parametrize("family", GOLDENS)


def test_every_family_has_a_golden():
    """The others have `transformers` as their oracle, and run the loop of SDAR or of LLaDA."""
    others = {"causal", "stable-diffcoder", "sdar-moe", "llada-moe"}
    assert {family.name for family in FAMILIES} - GOLDENS.keys() == others


@each_family
def test_the_family_and_its_ids_are_read_from_the_files(golden_engine, family):
    bundle, golden = golden_engine(family)[0].bundle, GOLDENS[family]
    expected = "causal" if family in CAUSAL else golden["family"]
    assert (bundle.family, bundle.decoding.mask_id) == (expected, golden["mask_id"])
    role_end = [259] if family == "llada2" else []  # its authors' loop runs past a turn's end
    assert bundle.stop_ids == sorted(golden["stop_ids"] + role_end)


@each_family
def test_each_case_alone(golden_engine, family):
    engine, runtime = golden_engine(family, prefix_cache_mb=0)
    for case in GOLDENS[family]["cases"]:
        runtime.batches.clear()
        assert result_of(engine.generate(**request_of(case))) == expected_of(case)
        assert len(runtime.batches) <= case["passes"]


@each_family
@pytest.mark.parametrize("runtime_name", ["native", "onnxruntime"])  # tests/gpu has the others
def test_all_cases_at_once_and_again_from_cached_prefixes(golden_engine, family, runtime_name):
    engine, runtime = golden_engine(family, runtime=runtime_name)
    cases = GOLDENS[family]["cases"] * 2
    streams = start_together(engine, map(request_of, cases))
    assert [result_of(Reply.join(stream)) for stream in streams] == list(map(expected_of, cases))
    assert most_sequences(runtime) > 1


@each_family
def test_texts_and_chats_become_the_authors_prompts(golden_engine, family):
    engine, _ = golden_engine(family)
    for case in GOLDENS[family]["cases"]:
        given = {"prompt": None if "messages" in case else case["prompt_text"]}
        reply = engine.generate(**request_of(case, messages=case.get("messages"), **given))
        assert reply.prompt_tokens == len(case["prompt_ids"])
        assert result_of(reply) == expected_of(case)


# The others go through the gateway, in tests/sparse.
@pytest.mark.parametrize("family", sorted({*DENSE, "qwen3.5-moe", "gemma4-e"}))
@pytest.mark.default_cases("nemotron")
def test_through_triton(tmp_path, family):
    with (
        serving(tmp_path, ROOT / family) as server,
        Client(server.url("grpc")) as grpc,
        Client(server.url("http")) as http,
    ):
        for index, case in enumerate(GOLDENS[family]["cases"]):
            reply = (http if index % 2 else grpc).generate(**request_of(case))
            assert result_of(reply) == expected_of(case)
