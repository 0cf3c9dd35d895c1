"""Images through Triton and the gateway, with the stock SDKs."""

import base64
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import anthropic
import httpx
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton
from PIL import Image

from remask.cli import main
from remask_client import Client
from tests.images.common import QWEN, SMOLVLM, asking, golden_of, noise, request_of, saved
from tests.servers import serving

CASES = golden_of(QWEN)["cases"]
FILE, QUESTION = QWEN / "first.png", CASES[0]["messages"][0]["content"][1]["text"]
ANSWER = CASES[0]["output_text"]


def base64_of(path):
    return base64.b64encode(path.read_bytes()).decode()


def sdk_answers(server, path, question, detail="auto"):
    """From chat completions, Responses and Messages."""
    data, greedy = base64_of(path), {"model": "remask", "temperature": 0}
    url, http = f"data:image/png;base64,{data}", httpx.Client(trust_env=False)
    ours = openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="none", http_client=http)
    part = {"type": "image_url", "image_url": {"url": url, "detail": detail}}
    chat = ours.chat.completions.create(messages=asking(part, question), max_tokens=24, **greedy)
    parts = (
        {"type": "input_image", "image_url": url, "detail": detail},
        {"type": "input_text", "text": question},
    )
    response = ours.responses.create(input=asking(*parts), max_output_tokens=24, **greedy)
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    message = anthropic.Anthropic(base_url=server.gateway, api_key="none").messages.create(
        model="remask", messages=asking(block, question), max_tokens=24, extra_body=greedy
    )
    return chat.choices[0].message.content, response.output_text, message.content[0].text


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    flags = "--no-drafter", "--allowed-media-domains", "listed.invalid", "127.0.0.1"
    with serving(tmp_path_factory.mktemp("qwen"), QWEN, *flags) as server:
        yield server


@pytest.fixture
def post(qwen):
    with httpx.Client(base_url=qwen.gateway, trust_env=False, timeout=60) as http:
        yield lambda path, **body: http.post(path, json={"temperature": 0} | body)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_golden_matches_through_triton(qwen, protocol):
    with Client(qwen.url(protocol)) as client:
        for case in CASES:
            assert client.generate(**request_of(QWEN, case)).token_ids == case["output_ids"]


def test_the_golden_matches_through_the_gateway(post, qwen):
    for case in CASES:
        reply = post("/v1/chat/completions", **request_of(QWEN, case)).json()
        assert reply["choices"][0]["message"]["content"] == case["output_text"]
        assert reply["usage"]["prompt_tokens"] == len(case["prompt_ids"])
    assert sdk_answers(qwen, FILE, QUESTION) == (ANSWER,) * 3
    (model,) = httpx.get(f"{qwen.gateway}/v1/models", trust_env=False).json()["data"]
    assert model["input_modalities"] == ["text", "image"]


def test_tritons_own_clients_send_a_file_or_its_base64(qwen):
    inputs = []
    for name, datatype, value in [
        ("text_input", "BYTES", np.array([QUESTION], object)),
        ("image", "BYTES", np.array([FILE.read_bytes()], object)),
        ("max_tokens", "INT32", np.array([24], np.int32)),
    ]:
        inputs.append(triton.InferInput(name, [1], datatype).set_data_from_numpy(value))
    with triton.InferenceServerClient(f"127.0.0.1:{qwen.addresses.grpc}") as client:
        assert client.infer("generator_unary", inputs).as_numpy("text_output")[0].decode() == ANSWER
    body = {"text_input": QUESTION, "image": base64_of(FILE), "max_tokens": 24}
    url = f"http://127.0.0.1:{qwen.addresses.http}/v2/models/generator_unary/generate"
    assert httpx.post(url, json=body, trust_env=False).json()["text_output"] == ANSWER


def test_generate_takes_a_file(qwen, capsys):
    command = ["generate", QUESTION, "--url", qwen.url("grpc"), "--max-tokens=24", "--image"]
    assert main([*command, str(FILE)]) == 0
    assert ANSWER in capsys.readouterr().out
    assert main([*command, "missing.png"]) != 0
    assert "can't read missing.png" in capsys.readouterr().err


def test_tool_results_and_stored_responses_keep_their_images(post):
    url, tokens = f"data:image/png;base64,{base64_of(FILE)}", 42 + 2
    image = {"type": "input_image", "image_url": url}
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}

    def responses(*output):
        result = {"type": "function_call_output", "call_id": "1", "output": [*output]}
        return post(
            "/v1/responses", input=[*asking("go"), call, result], max_output_tokens=1
        ).json()

    def messages(*content):
        use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [*content]}
        return post(
            "/v1/messages/count_tokens", messages=[*asking("go"), use, *asking(result)]
        ).json()

    text, block = (
        {"type": "text", "text": "a"},
        {"type": "image", "source": {"type": "url", "url": url}},
    )
    assert messages(text, block)["input_tokens"] == messages(text)["input_tokens"] + tokens
    turns = responses(text, image), responses(text)
    later = [
        post("/v1/responses", previous_response_id=t["id"], input="b", max_output_tokens=1).json()
        for t in turns
    ]
    assert turns[0]["usage"]["input_tokens"] == turns[1]["usage"]["input_tokens"] + tokens
    assert abs(later[0]["usage"]["input_tokens"] - later[1]["usage"]["input_tokens"] - tokens) < 4


def test_a_listed_host_is_fetched_and_a_large_body_is_taken(post):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=QWEN)) as host:
        threading.Thread(target=host.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{host.server_port}/first.png"
        chat = asking({"type": "image_url", "image_url": {"url": url}}, QUESTION)
        reply = post("/v1/chat/completions", messages=chat, max_tokens=24).json()
    assert reply["choices"][0]["message"]["content"] == ANSWER
    photo = saved(noise(2000, 1500), compress_level=0)
    assert post("/v1/chat/completions", messages=asking(photo), max_tokens=1).status_code == 200


def test_an_image_in_a_system_message_is_told_where_it_belongs(post):
    system = asking(FILE.read_bytes())[0] | {"role": "system"}
    refusal = post("/v1/chat/completions", messages=[system, *asking("what?")])
    assert refusal.status_code == 400
    assert "must be in a user's message" in refusal.text


def test_bad_images_get_a_400_while_another_stream_goes_on(post, qwen):
    unlisted = {
        "type": "image_url",
        "image_url": {"url": f"http://localhost:{qwen.addresses.http}/a.png"},
    }
    bad = {
        "is damaged": FILE.read_bytes()[:200],
        "has 10000 by 10000 pixels": saved(Image.new("1", (10_000, 10_000))),
        "--allowed-media-domains": unlisted,
    }
    with Client(qwen.url("grpc")) as client:
        stream = client.stream("a stone", max_tokens=900, ignore_eos=True)
        first = next(stream)
        for cause, image in bad.items():
            refusal = post("/v1/chat/completions", messages=asking(image, "what?"))
            assert refusal.status_code == 400
            assert refusal.json()["error"]["message"].startswith("image 1, in messages[0], ")
            assert cause in refusal.json()["error"]["message"]
        assert [first, *stream][-1].completion_tokens == 900


@pytest.mark.slow
def test_smolvlm_matches_its_golden_and_answers_each_sdk(tmp_path):
    golden = golden_of(SMOLVLM)
    flags = "--revision", golden["revision"], "--precision=fp32"
    with serving(tmp_path, golden["model"], *flags) as server, Client(server.url("grpc")) as client:
        for case in golden["cases"]:
            request = request_of(SMOLVLM, case)
            assert client.tokenize(messages=request["messages"]) == case["prompt_ids"]
            assert client.generate(**request).token_ids == case["output_ids"]
        # Messages has no `detail`. So this takes the picture that the golden splits into tiles.
        case = golden["cases"][-1]
        answers = sdk_answers(
            server, SMOLVLM / "pair.png", case["messages"][0]["content"][1]["text"]
        )
        assert answers == (case["output_text"],) * 3
