import json

import numpy as np
import pytest
import torch

from remask import Engine
from remask.cli import main
from remask.errors import ModelError
from remask.training.adapt import adapt
from remask.training.adapter_trainer import AdapterTrainer, predict
from remask.training.corpus import Example, roll_out
from remask_export.adapter import Adapter
from remask_export.checkpoint.checkpoint import Checkpoint
from tests import tiny
from tests.passes import batch_of, draft_pass
from tests.probe import native_runtime
from tests.training.networks import counted_time, load_network  # noqa: F401


def test_training_computes_what_serving_does(tiny_model, tiny_adapter, tiny_bundle, tiny_oracle):
    network, ids = load_network(tiny_model), tiny.random_ids(30)
    weights = Adapter.open(tiny_adapter).read(network.architecture)
    adapter = {name: torch.from_numpy(weight) for name, weight in weights.items()}

    draft, target, _ = predict(
        network, adapter, Example(ids[:5], ids[5:]), blocks=[(9, 2), (19, 3)]
    )

    runtime = native_runtime(tiny_bundle, 1)
    served = runtime.run(batch_of(draft_pass(0, ids[:20], [3])))[1:]
    np.testing.assert_allclose(draft[2:], served, atol=2e-4)
    np.testing.assert_allclose(target[2:], tiny.oracle_logits(tiny_oracle, ids)[20:23], atol=2e-4)


@pytest.mark.parametrize(
    ("body", "options"), [("Qwen3", {"head_dim": 8}), ("Mistral", {"sliding_window": 6})]
)
def test_rollouts_of_uneven_prompts_are_the_models_own(tmp_path, body, options):
    model = tiny.write_checkpoint(tmp_path, body, **options)
    oracle = tiny.load_oracle(model)
    prompts = [tiny.random_ids(3 + 2 * seed, seed) for seed in range(10)]
    oracle.config.eos_token_id = oracle.generation_config.eos_token_id = None
    endless = [tiny.oracle_greedy(oracle, prompt, 12) for prompt in prompts]
    stops = {endless[0][2], endless[4][6]}
    ends = [next((n for n, t in enumerate(ids, 1) if t in stops), 12) for ids in endless]

    answers = roll_out(load_network(model), prompts, [0.0] * 10, 12, stops, seed=0)

    assert answers == [ids[:end] for ids, end in zip(endless, ends, strict=True)]


def test_training_improves_the_drafts_and_resumes_exactly(tiny_model):
    """The answers repeat a few tokens, since no adapter can foresee a random model's own."""
    network = load_network(tiny_model)
    prompts = [tiny.random_ids(2, seed) for seed in range(64)]
    answers = [[5, 6, 7] * 8] * 64
    examples = [Example(*pair) for pair in zip(prompts, answers, strict=True)]
    training, held_out = examples[8:], examples[:8]
    trainer = AdapterTrainer(network, rank=8, masks=2)
    before = trainer.accuracy(held_out)

    for step in range(200):
        trainer.step(training, step, step / 201)

    assert trainer.accuracy(held_out)[0] > before[0] + 0.15
    resumed = AdapterTrainer(network, rank=8, masks=2)
    resumed.restore({name: tensor.clone() for name, tensor in trainer.state().items()})
    for each in (trainer, resumed):
        each.step(training, 200, 0.5)
    torch.testing.assert_close(resumed.weights, trainer.weights)


@pytest.mark.usefixtures("counted_time")
def test_a_run_that_is_stopped_goes_on_with_its_answers(tiny_model, tmp_path):
    checkpoint = Checkpoint.open(tiny_model)

    def interrupt(spent, status):
        if status.startswith("training"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        adapt(checkpoint, tmp_path, seconds=1, progress=interrupt)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("work/answers-*")}
    assert written
    assert not (tmp_path / "adapter.safetensors").exists()

    first, again, longer = (adapt(checkpoint, tmp_path, seconds=s) for s in (1, 1, 4))

    assert all(path.stat().st_mtime_ns == when for path, when in written.items())
    assert 0 < first.tally.steps == again.tally.steps < longer.tally.steps
    with pytest.raises(ModelError, match="other rank"):
        adapt(checkpoint, tmp_path, seconds=1, rank=2)


@pytest.mark.usefixtures("counted_time")
def test_the_command_makes_an_adapter_that_serving_finds(tmp_path, capsys):
    model = tiny.write_checkpoint(tmp_path / "model", "Qwen3")
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("\n".join(json.dumps({"prompt": f"Question {n % 6}"}) for n in range(12)))
    with Engine.load(model) as engine:
        before = engine.generate("Question", max_tokens=30)

    flags = ["--prompts", str(prompts), "--minutes", "0.02", "--masks", "2"]
    assert main(["adapt", str(model), *flags, "--encoding", "cp1252"]) == 0

    report = capsys.readouterr().out
    assert f"--prompts {prompts} --encoding cp1252" in report  # the command that makes it again
    assert "Data: 5 answers" in report
    assert "On 1 held-out answers" in report
    with Engine.load(model) as engine:
        assert engine.bundle.masks == 2
        assert engine.generate("Question", max_tokens=30).token_ids == before.token_ids
