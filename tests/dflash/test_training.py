import shutil
from types import SimpleNamespace

import pytest
import torch

from remask import Engine
from remask.cli import main
from remask.errors import ModelError
from remask.loading.models import prepare_bundle
from remask.models.head_config import HeadConfig
from remask.training import corpus
from remask.training.adapt import adapt_head, encode_prompts
from remask.training.head_trainer import HeadTrainer
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.heads import read_source
from remask_export.draft_head import publish
from tests import tiny
from tests.dflash.golden import (
    CASES,
    CONFIG,
    HEAD,
    LIMITS,
    TARGET,
    missing_rounds,
    request_of,
    rounds_of,
)
from tests.families.test_causal import KINDS
from tests.goldens import ROOT
from tests.training.networks import counted_time, load_network  # noqa: F401

pytestmark = pytest.mark.usefixtures("counted_time")


def test_a_head_learns(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_MOST_ROWS", 8)
    prompts = [(1, [{"role": "user", "content": case["output_text"][:9]}]) for case in CASES]
    checkpoint = Checkpoint.open(TARGET)
    options = {"prompts": encode_prompts(prompts, checkpoint), "layers": 1, "block_size": 4}
    report = adapt_head(checkpoint, tmp_path, seconds=50, **options)
    assert report.accuracy[0] > report.untrained[0] + 0.15


def test_training_and_serving_compute_the_same_drafts(tmp_path, drafts):
    """The golden head goes through the trainer and its feature scales, and is published again."""
    head, case = HeadConfig.read(CONFIG, "golden"), CASES[2]
    target = load_network(TARGET)
    example = corpus.Example(case["prompt_ids"], case["output_ids"] + [0] * 16)  # room for a block
    trainer = HeadTrainer(target, head, example)
    weights = read_source(HEAD, "golden", prepare_bundle(TARGET)).open(HEAD)
    state = {f"{name}/weight": torch.from_numpy(weights.read(name)) for name in trainer.arrays()}
    state["fc.weight/weight"] /= trainer.state()["feature_scales"]
    trainer.restore(state)
    texts, expected = zip(*rounds_of(case), strict=True)
    anchors = SimpleNamespace(sample=lambda *_: [len(text) - 1 for text in texts])
    logits, _, _ = trainer._predict(example, 0, anchors)
    assert logits.argmax(-1).view(-1, 15).tolist() == list(expected)
    publish(tmp_path, head, trainer.arrays())
    with Engine.load(TARGET, drafter=tmp_path, **LIMITS) as engine:
        engine.generate(**request_of(case))
    assert not missing_rounds([case], drafts)


@pytest.mark.parametrize("kind", ["causal", "nemotron", "Gemma3"])
def test_the_command_resumes(tmp_path, tmp_path_factory, capsys, kind):
    model = {"causal": TARGET, "nemotron": ROOT / "nemotron"}.get(kind)
    model = model or tiny.write_checkpoint(tmp_path_factory.mktemp(kind), kind, **KINDS[kind])
    for minutes, steps in (("0.05", 2), ("0.07", 4)):
        main(["adapt", str(model), "--drafter", "--minutes", minutes, "-o", str(tmp_path)])
        output = capsys.readouterr().out
        assert f"Training: {steps} steps" in output
    assert f"--drafter {tmp_path}" in output
    with Engine.load(model, drafter=tmp_path, **LIMITS) as engine:
        drafted = engine.generate([1, 2, 3], max_tokens=8, width=8, temperature=0)
        plain = engine.generate([1, 2, 3], max_tokens=8, strategy="autoregressive", temperature=0)
    assert drafted.token_ids == plain.token_ids


def test_a_checkpoint_is_never_overwritten(tmp_path):
    folder = shutil.copytree(TARGET, tmp_path / "model")
    with pytest.raises(ModelError, match="holds another model"):
        adapt_head(Checkpoint.open(folder), folder, seconds=1)
