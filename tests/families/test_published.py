"""A checkpoint's real weights, for whoever can download them:

REMASK_TEST_MODEL=dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1 make test ARGS="-k published"
"""

import os

import pytest

from remask import Engine

MODEL = os.environ.get("REMASK_TEST_MODEL")

pytestmark = [
    pytest.mark.skipif(not MODEL, reason="set REMASK_TEST_MODEL to a hub id or a folder"),
    pytest.mark.timeout(3600),
]


@pytest.fixture(scope="module")
def published():
    with Engine.load(MODEL, precision=os.environ.get("REMASK_TEST_PRECISION")) as engine:
        yield engine


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("What is the capital of France?", "Paris"),
        ("What is 2 + 2?", "4"),
        ("Write a Python function add(a, b) that returns the sum of a and b.", "a + b"),
    ],
)
def test_it_knows_the_answer(published, question, answer):
    reply = published.generate(messages=[{"role": "user", "content": question}], max_tokens=128)
    assert answer in reply.text
