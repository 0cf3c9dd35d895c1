"""No input gives a server error, or stops the loop."""

import json
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from remask_client import DeadlineExceeded, InvalidRequest, wire
from remask_client.grpc_transport import GrpcTransport
from tests.servers import serving

VOCABULARY = """
type object array string integer properties required items enum const $ref # anyOf format pattern
minimum role user assistant tool content function name parameters arguments tool_calls fim edit
apply none auto instant high threshold autoregressive
"""
WORDS = st.sampled_from(VOCABULARY.split())
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)
TEXTS = WORDS | st.text(max_size=20) | JSON.map(json.dumps)
VALUES = {
    "BYTES": TEXTS,
    "BOOL": st.booleans(),
    "INT32": st.integers(0, 12) | st.integers(-(2**31), 2**31 - 1),
    "UINT64": st.integers(0, 2**64 - 1),
    "FP32": st.floats(0, 1, width=32) | st.floats(width=32),
}
TOOL = st.fixed_dictionaries(
    {"function": st.fixed_dictionaries({"name": WORDS, "parameters": JSON})}
)
SPECIAL = {"tools": st.lists(TOOL, max_size=2).map(json.dumps)}
PROFILE = settings(
    max_examples=400,
    deadline=None,
    database=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def tensors(draw):
    values = {"text_input": "Hi", "max_tokens": 8}
    for name in draw(st.lists(st.sampled_from(list(wire.INPUTS)), max_size=4)):
        datatype, is_list = wire.INPUTS[name]
        one = SPECIAL.get(name, VALUES[datatype])
        if name in ("messages", "input_ids"):
            values.pop("text_input", None)
        values[name] = draw(st.lists(one, max_size=4) if is_list else one)
    return values


@pytest.fixture(scope="module")
def tiny_server(tmp_path_factory, tiny_bundle):
    flags = [tiny_bundle.path, "--max-context=256"]
    with serving(tmp_path_factory.mktemp("fuzzed"), *flags) as server:
        yield server
        assert httpx.get(f"{server.gateway}/health", trust_env=False).status_code == 200
    for sign in ("Traceback", "Restarting", "code=internal", "status=500"):
        assert sign not in server.output()


def test_tritons_inputs(tiny_server):
    @PROFILE
    @given(tensors())
    def check(values):
        with suppress(InvalidRequest, DeadlineExceeded):
            assert list(transport.call(values, 60))[-1]["finish_reason"]

    with closing(GrpcTransport(tiny_server.url("grpc").partition("//")[2], False)) as transport:
        check()


def test_schemathesis_over_the_gateway(tiny_server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(
        '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", 504]\n'  # for `timeout`
    )
    command = [Path(sys.executable).with_name("st"), "run", f"{tiny_server.gateway}/openapi.json"]
    command += ["--checks=not_a_server_error", "--max-examples=12", "--seed=1"]
    command += ["--phases=examples,fuzzing", "--suppress-health-check=all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
    assert "status=200" in tiny_server.output()
