"""The gateway's flags and routes that come from vLLM and llama-server, and web pages' calls."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from queue import Queue

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from remask.cli import make_parser
from remask.cli.lifecycle import Access, open_gateway
from remask.gateway.routing.backends import LocalBackend
from remask.gateway.routing.models import Catalogue
from remask.serving.access import Sites
from remask.serving.installation import ServerError
from remask_client import InvalidRequest
from tests.gateway.calls import CHAT, user
from tests.servers import free_addresses

ASK = {"messages": user("Hi"), "max_tokens": 6, "ignore_eos": True}


def opened(*flags):
    words = ["serve", f"--port={free_addresses().gateway}", *flags]
    arguments = make_parser().parse_args(words)
    return open_gateway(arguments, Access.read(arguments))


@pytest.fixture
def start(engine, monkeypatch):
    """Gives a client of a gateway with these flags. Its `seen` has the engine's requests."""
    seen, submit = [], engine.submit
    monkeypatch.setattr(engine, "submit", lambda r, *rest: seen.append(r) or submit(r, *rest))

    @contextmanager
    def run(*flags):
        with opened(*flags) as gateway:
            gateway.start(Catalogue({"tiny": LocalBackend(engine)}))
            with httpx.Client(base_url=gateway.url, trust_env=False) as client:
                client.seen = seen
                yield client

    return run


def test_routes_answer_without_v1_and_under_the_root_path_and_still_ask_for_the_key(start):
    with start("--api-key=k", "--root-path=llm/") as client:
        for path in ("/chat/completions", "/llm/v1/chat/completions", "/llm/chat/completions"):
            assert client.post(path, json=ASK).status_code == 401
            assert client.post(path, json=ASK, headers={"x-api-key": "k"}).status_code == 200
        assert [client.get(path).status_code for path in ("/models", "/props")] == [401, 401]
        for path in ("/ping", "/v1/health", "/llm/", "/llm/playground/main.js"):
            assert client.get(path).status_code == 200
        assert client.post("/ping").status_code == 200
        assert client.get("/llm").headers["location"] == "/llm/"
        assert client.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]


def test_a_route_that_we_lack_says_so_and_a_foreign_page_is_refused(start):
    with start() as client:
        lacking = client.post("/v1/embeddings", json={"input": "a"})
        assert lacking.status_code == 404
        assert "no route POST /v1/embeddings" in lacking.json()["error"]["message"]
        assert client.get("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
        for headers in ({"Origin": "https://other.test"}, {"Host": "other.test"}):
            assert client.post(CHAT, json=ASK, headers=headers).status_code == 403
        assert not client.seen


@pytest.mark.parametrize(
    ("headers", "address", "is_allowed"),
    [
        ({"host": "localhost:1", "origin": "http://localhost:1"}, "127.0.0.1", True),
        ({"host": "localhost:1", "origin": "http://localhost:2"}, "127.0.0.1", False),
        ({"host": "other.test", "origin": "http://other.test"}, "127.0.0.1", False),
        ({"host": "localhost.other.test"}, "127.0.0.1", False),
        ({"host": "other.test"}, "10.0.0.1", True),
        ({"host": "[::1]:1"}, "127.0.0.1", True),
        ({"host": "host.docker.internal:1"}, "127.0.0.1", True),
        ({"host": "app.test", "origin": "https://app.test"}, "127.0.0.1", True),
        ({"origin": "https://proxy.test", "sec-fetch-site": "same-origin"}, "127.0.0.1", True),
    ],
)
def test_which_sites_are_foreign(headers, address, is_allowed):
    assert (Sites(["https://app.test"]).refusal(headers, address) is None) is is_allowed


def test_a_container_checks_the_host_on_every_address():
    assert Sites(checks_every_host=True).refusal({"host": "other.test"}, "10.0.0.1")


def test_defaults_fill_in_what_a_request_leaves_out(start, engine):
    config = '--override-generation-config={"top_k": 5, "max_new_tokens": 4}'
    variables = '--default-chat-template-kwargs={"enable_thinking": false, "a": 1}'
    with start("--temp=0.25", config, variables) as client:
        reply = client.post(CHAT, json=ASK).json()
        assert (reply["usage"]["completion_tokens"], "limit of 4" in reply["warning"]) == (4, True)
        own = {"temperature": 0, "chat_template_kwargs": {"a": 2}, "reasoning_effort": "high"}
        assert client.post(CHAT, json=ASK | own | {"max_tokens": 2}).status_code == 200
        assert client.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        assert client.post("/tokenize", json=ASK).json()["count"] == reply["usage"]["prompt_tokens"]
        props = client.get("/props").json()
    assert [
        (r.temperature, r.top_k, r.max_tokens, r.chat_template_kwargs) for r in client.seen
    ] == [
        (0.25, 5, 4, {"enable_thinking": False, "a": 1}),
        (0, 5, 2, {"a": 2}),
        (0.25, 5, 4, None),
    ]
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["temperature"]) == (
        engine.limits.max_context,
        0.25,
    )
    assert props["chat_template"] == engine.bundle.vocabulary().chat_template


@pytest.mark.parametrize("flag", ["--temp=3", '--override-generation-config={"num_beams": 2}'])
def test_a_wrong_default_stops_the_start(flag):
    with pytest.raises(InvalidRequest, match=r"temperature|num_beams"):
        opened(flag)


def test_a_seed_repeats_a_run_whose_answers_still_differ(start):
    def answers():
        with start("--seed=7", "--temp=2") as client:
            return [client.post(CHAT, json=ASK).json()["choices"] for _ in range(2)]

    first = answers()
    assert first == answers()
    assert first[0] != first[1]


@contextmanager
def grpc_collector(exports):
    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.put(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(1).wait()


@contextmanager
def http_collector(exports):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            exports.put(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server, ThreadPoolExecutor(1) as pool:
        server.timeout = 30
        pool.submit(server.handle_request)
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"


@pytest.mark.parametrize("collector", [grpc_collector, http_collector])
def test_a_request_becomes_a_span_in_its_callers_trace(start, collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
    exports, trace, parent = Queue(), "ab" * 16, "cd" * 8
    with collector(exports) as url, start(f"--otlp-traces-endpoint={url}") as client:
        body = ASK | {"messages": user("quetzal")}
        client.post(CHAT, json=body, headers={"traceparent": f"00-{trace}-{parent}-01"})
        export = exports.get(timeout=30)
    (span,) = export.resource_spans[0].scope_spans[0].spans
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == (
        "llm_request",
        trace,
        parent,
    )
    facts = {each.key: each.value for each in span.attributes}
    assert facts["gen_ai.usage.completion_tokens"].int_value == 6
    assert "error.type" not in facts
    assert "quetzal" not in str(export)


def test_a_port_that_is_taken_while_the_model_loads_is_named():
    with (
        pytest.raises(ServerError, match="choose another --port"),
        opened() as gateway,
        socket.create_server(("127.0.0.1", httpx.URL(gateway.url).port)),
    ):
        gateway.start(Catalogue({}))
