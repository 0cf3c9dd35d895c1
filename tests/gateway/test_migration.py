"""What tools that were written for vLLM or llama-server call."""

from importlib.metadata import version

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from remask.loading.models import DEFAULT_MODEL
from remask_client import Client, Update
from tests.gateway.calls import CHAT, FRANCE, events, user
from tests.gateway.scripted import Scripted, in_process

SCORED = Update(
    text="!",
    token_ids=[3],
    logprobs=[-3.0],
    top_logprobs=[[(3, -3.0)]],
    finish_reason="length",
    completion_tokens=1,
    token_bytes={1: b"Hi", 2: b" you", 3: b"!"},
    prompt_ids=[1, 2],
    prompt_logprobs=[-2.0],
    prompt_top_logprobs=[[(3, -0.5)]],
)


@pytest.fixture(params=["triton", "in process"])
def either(request):
    if request.param == "triton":
        return request.getfixturevalue("api")
    return in_process(request.getfixturevalue("default_engine"), [DEFAULT_MODEL, "too"])


def test_tokenize_gives_the_prompt_that_the_model_gets(either):
    chat = either.post("/tokenize", json={"messages": FRANCE, "return_token_strs": True}).json()
    usage = either.post(CHAT, json={"messages": FRANCE, "max_tokens": 1}).json()["usage"]
    assert chat["count"] == len(chat["tokens"]) == usage["prompt_tokens"]
    assert chat["max_model_len"] == either.get("/v1/models").json()["data"][0]["max_model_len"]
    spelt = either.post("/detokenize", json={"tokens": chat["tokens"]}).json()["prompt"]
    assert spelt == "".join(chat["token_strs"])
    assert spelt.endswith("<|im_start|>assistant\n")
    for text in ("", "你好 🙂", "a b " * 9000):
        ids = either.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()
        assert either.post("/detokenize", json=ids).json() == {"prompt": text}
    for ids in ([-1], [10**6], [2**40]):
        assert either.post("/detokenize", json={"tokens": ids}).status_code == 400


def test_the_clients_and_the_unary_model_tokenize(server, default_engine):
    for protocol in ("grpc", "http"):
        with Client(server.url(protocol)) as client:
            assert client.tokenize(messages=FRANCE) == default_engine.tokenize(messages=FRANCE)
            assert client.detokenize(client.tokenize("Hi")) == "Hi"
    url = f"{server.url('http')}/v2/models/generator_unary/generate"
    body = {"query": "tokenize", "text_input": "Hi you", "raw": True}
    reply = httpx.post(url, json=body, trust_env=False).json()
    assert reply["token_ids"] == default_engine.tokenize("Hi you")


def test_one_page_has_all_metrics(either):
    def read(**params):
        families = text_string_to_metric_families(either.get("/metrics", params=params).text)
        return [sample for family in families for sample in family.samples]

    body = {"messages": FRANCE, "max_tokens": 3, "temperature": 0}
    assert either.post(CHAT, json=body).json()["choices"][0]["finish_reason"] == "length"
    own = [each for each in read() if each.labels.get("model") == DEFAULT_MODEL and each.value]
    names = ["time_per_token_seconds_sum", "queue_seconds_count", "request_prompt_tokens_sum"]
    names += ["request_completion_tokens_sum", "kv_cache_pages", "gateway_replica_up"]
    assert {each.name for each in own} >= {f"remask_{name}" for name in names}
    assert any(each.labels.get("reason") == "length" for each in own)
    assert all(each.name.startswith("remask_gateway_responses") for each in read(only="gateway"))


def test_the_version_and_the_context_error_that_litellm_knows(api):
    assert api.get("/version").json() == {"version": version("remask")}
    context = api.get("/v1/models").json()["data"][0]["max_model_len"]
    error = api.post(CHAT, json={"messages": user("a b " * context)}).json()["error"]
    assert error["message"].startswith(f"This model's maximum context length is {context} tokens")


@pytest.mark.parametrize(("max_tokens", "text"), [(0, "Hi you"), (1, "Hi you!")])
def test_echo_scores_a_prompt_as_lm_eval_reads_it(max_tokens, text):
    gateway, length = Scripted(SCORED), 2 + max_tokens
    body = {"prompt": [[1, 2], [1, 2]], "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    whole = gateway.post("/v1/completions", json=body).json()
    chunks = events(gateway.post("/v1/completions", json=body | {"stream": True}))
    assert whole["usage"]["completion_tokens"] == 2 * max_tokens
    for choice in (*whole["choices"], chunks[0]["choices"][0]):
        assert choice["text"] == text
        assert choice["logprobs"] == {
            "tokens": ["Hi", " you", "!"][:length],
            "token_logprobs": [None, -2.0, -3.0][:length],
            "top_logprobs": [None, {"!": -0.5, " you": -2.0}, {"!": -3.0}][:length],
            "text_offset": [0, 2, 6][:length],
        }
    assert all(each.prompt_logprobs and each.max_tokens == 1 for each in gateway.requests)


def test_echo_spells_a_prompt_of_ids(api, default_engine):
    body = {"prompt": default_engine.tokenize("Hi you"), "echo": True, "max_tokens": 0}
    assert api.post("/v1/completions", json=body).json()["choices"][0]["text"] == "Hi you"


def test_vllms_fields_reach_the_request():
    gateway = Scripted(Update(text="Hi", finish_reason="stop", completion_tokens=1))
    body = {"prompt": "Hi", "logprobs": None, "best_of": 1, "skip_special_tokens": True}
    body |= {"ignore_eos": True, "min_p": 0.1, "logit_bias": {"5": -100}, "stop_token_ids": [7]}
    body |= {"structured_outputs": {"json": '{"type": "integer"}'}, "stream": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    assert events(gateway.post("/v1/completions", json=body))[0]["usage"]["completion_tokens"] == 1
    (request,) = gateway.requests
    assert (request.ignore_eos, request.min_p, request.logit_bias) == (True, 0.1, {5: -100})
    assert (request.stop_ids, request.json_schema) == ((7,), {"type": "integer"})


def test_infill_as_llama_vim_calls_it(api):
    body = {"input_prefix": "def add(a, b):\n", "prompt": "    return", "input_suffix": "\n"}
    body |= {"input_extra": [{"filename": "a.py", "text": "import os\n", "time": [1, 2]}]}
    body |= {"n_predict": 8, "n_indent": 4, "top_k": 40, "top_p": 0.9, "stream": False, "stop": []}
    body |= {"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True, "id_slot": 0}
    body |= {"t_max_prompt_ms": 500, "t_max_predict_ms": 1000}
    body["response_fields"] = ["content", "timings/prompt_n", "truncated", "tokens_cached"]
    reply = api.post("/infill", json=body).json()
    assert (list(reply), reply["content"].strip()) == (body["response_fields"], "a + b")
    warm_up = {"input_prefix": "", "prompt": "", "n_predict": 0, "response_fields": [""]}
    assert api.post("/infill", json=body | warm_up).json() == {}


def test_infill_ends_before_a_line_that_is_indented_too_little():
    gateway = Scripted(Update(text="1\n\n    b = 2\n  "), Update(text="c", finish_reason="length"))
    results = gateway.post(
        "/infill", json={"prompt": "    a = ", "n_indent": 4, "n_cmpl": 2}
    ).json()
    assert [each["content"] for each in results] == ["1\n\n    b = 2"] * 2
