import json
import shutil

import pytest

from remask.loading.models import prepare_bundle
from tests.goldens import ROOT

ASK = [{"role": "user", "content": "Hi"}]
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% endfor %}"
    "<think>{% if enable_thinking is false %}</think>{% endif %}"
)


@pytest.fixture(params=["nemotron", "sdar"])
def thinker(request, probed, tmp_path):
    """Its template opens the thinking, which random weights seldom close."""
    folder = shutil.copytree(ROOT / request.param, tmp_path / request.param)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return probed(prepare_bundle(folder))[0]


def test_effort_sets_the_budget_and_thinking_comes_apart(thinker):
    budgets = {"instant": 0, "low": 21, "medium": 41, "high": 61}  # with the closing token
    for effort, budget in budgets.items():
        replies = [
            thinker.generate(
                messages=ASK,
                reasoning_effort=effort,
                json_schema={"enum": ["yes"]},
                max_tokens=80,
                temperature=1,
                seed=seed,
            )
            for seed in range(4)
        ]
        most = max(reply.reasoning_tokens for reply in replies)
        assert budget <= most <= budget + 2 * bool(budget)  # newlines after the thought count too
        for reply in replies:
            assert json.loads(reply.text) == "yes"
            assert bool(reply.reasoning) == bool(budget) or reply.reasoning_tokens < 3
            assert "think>" not in reply.reasoning


def test_less_effort_takes_fewer_passes_of_a_lossy_strategy(probed):
    engine, _ = probed(prepare_bundle(ROOT / "llada"))
    passes = [
        engine.generate(messages=ASK, strategy="low_confidence", max_tokens=32, reasoning_effort=e)
        for e in ("instant", "low", "medium")
    ]
    assert [reply.passes for reply in passes] == [8, 16, 32]
