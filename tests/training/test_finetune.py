import json
import logging
import random
import shutil

import numpy as np
import pytest

from remask import Engine
from remask.cli import main
from remask.loading.models import adapter_home, prepare_bundle
from remask.models.families import FAMILIES
from remask.text.tokenizer import Tokenizer
from remask.training.corpus import Example
from remask.training.dataset import read_dataset
from remask.training.finetune import Schedule, finetune
from remask_export.adapter import Adapter
from remask_export.checkpoint.checkpoint import Checkpoint
from tests import tiny
from tests.goldens import DENSE, ROOT
from tests.tasks.templates import user
from tests.training.networks import counted_time  # noqa: F401

CIPHER = str.maketrans("abcdefgh", "QWERTYUI")
PAIRS = [{"prompt": "one", "completion": "red sky at night"}, {"prompt": "two", "completion": "42"}]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def tune(model, rows, folder, *flags):
    data = write_rows(folder / "data.jsonl", rows)
    assert main(["finetune", str(model), str(data), f"-o={folder / 'tuned'}", *flags]) == 0
    return folder / "tuned"


@pytest.mark.parametrize("family", ["a2d-mdlm", "sdar"])
@pytest.mark.default_cases("a2d-mdlm")
def test_a_random_model_learns_a_cipher_and_serves_several_tokens_a_pass(tmp_path, family):
    chance = random.Random(0)
    words = list(dict.fromkeys("".join(chance.choices("abcdefgh", k=7)) for _ in range(8000)))
    rows = [{"prompt": word, "completion": word.translate(CIPHER)} for word in words[50:]]
    model = tiny.write_checkpoint(
        tmp_path / family,
        spread=0.05,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=4,
        vocab_size=259,
        mask_token_id=258,
        block_size=4,
        rope_theta=30.0,
    )
    flags = ["--raw", "--epochs=1", "--batch-size=24", "--rank=64", "--learning-rate=0.005"]
    tuned = tune(model, rows, tmp_path, f"--family={family}", *flags)
    with Engine.load(tuned) as engine:
        replies = [
            engine.generate(
                word,
                strategy="threshold",
                max_tokens=12,
                block_size=None if family == "sdar" else 12,
            )
            for word in words[:50]
        ]
    right = sum(
        reply.text == word.translate(CIPHER) for reply, word in zip(replies, words, strict=False)
    )
    assert right > 45
    assert np.mean([reply.tokens_per_pass for reply in replies]) > 2


@pytest.mark.parametrize("family", [f for f in FAMILIES if f.name in DENSE], ids=lambda f: f.name)
@pytest.mark.default_cases("nemotron", "sdar", "dream")
def test_each_familys_objective_teaches_all_its_strategies(tmp_path, probed, family):
    validation = write_rows(tmp_path / "validation.jsonl", PAIRS)
    flags = [f"--validation={validation}", "--epochs=4", "--batch-size=4", "--learning-rate=0.01"]
    tuned = tune(ROOT / family.name, PAIRS * 100, tmp_path, "--rank=32", *flags)
    engine, _ = probed(prepare_bundle(tuned))
    for strategy in family.decoding.strategies:
        for row in PAIRS:
            reply = engine.generate(messages=user(row["prompt"]), strategy=strategy, max_tokens=32)
            assert (reply.text, reply.finish_reason) == (row["completion"], "stop"), strategy


@pytest.mark.usefixtures("counted_time")
def test_an_adapted_model_keeps_an_adapter_and_transformers_agrees(tmp_path, caplog):
    model = tiny.write_checkpoint(tmp_path / "base", "Qwen2", shard_size="40KB")
    (home := adapter_home(Checkpoint.open(model).origin)).mkdir(parents=True)
    start = Adapter.open(tiny.write_adapter(home, model))
    with caplog.at_level(logging.INFO):
        tuned = tune(model, PAIRS * 100, tmp_path, "--denoiser-minutes=0.02", "--epochs=4")
    losses = [float(m.rpartition(" ")[2]) for m in caplog.messages if m.startswith("Validation")]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 10
    with Engine.load(shutil.move(tuned, tmp_path / "moved")) as engine:
        assert engine.bundle.masks == start.masks
        assert engine.bundle.recipe.adapter != start.digest()
        prompt = engine.tokenizer.encode_chat(user("one"))
        reply = engine.generate(prompt)
    assert reply.text == "red sky at night"
    assert reply.token_ids == tiny.oracle_greedy(tiny.load_oracle(tmp_path / "moved"), prompt, 30)


def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, tiny_model):
    examples = [Example(tiny.random_ids(5, n), tiny.random_ids(n + 1, n)) for n in range(8)]
    steps = []

    def run(name, stop_at=None):
        def progress(step, *_):
            steps.append(step)
            if step == stop_at:
                raise KeyboardInterrupt

        schedule = Schedule(epochs=2, batch_size=3)
        finetune(
            Checkpoint.open(tiny_model), examples, examples, tmp_path / name, schedule, progress
        )
        return (tmp_path / name / "model.safetensors").read_bytes()

    with pytest.raises(KeyboardInterrupt):
        run("stopped", stop_at=4)
    assert not (tmp_path / "stopped" / "config.json").exists()
    resumed = run("stopped")
    assert steps == [1, 2, 3, 4, 4, 5, 6]
    assert resumed == run("whole") != (tiny_model / "model.safetensors").read_bytes()


def test_every_answer_of_a_chat_is_an_example_as_the_server_would_prompt_it(tmp_path, engine):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = [
        *user("a"),
        {"role": "assistant", "content": "skipped", "weight": 0},
        *user("b"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "7"},
        {"role": "assistant", "content": "seven"},
    ]
    tools = [{"type": "function", "function": {"name": "f"}}]
    path = write_rows(tmp_path / "data.jsonl", [{"messages": chat, "tools": tools}])
    ((called, said),) = read_dataset(path, Tokenizer(engine.bundle.vocabulary()), 1000, raw=False)
    assert '{"name": "f", "arguments": {}}' in engine.tokenizer.decode(called.answer)
    assert said.answer == [*engine.tokenizer.encode("seven"), tiny.END]
    served = engine.generate(messages=chat[:-1], tools=tools, max_tokens=1)
    assert served.prompt_tokens == len(said.prompt)


def test_bad_rows_are_all_named_before_training(tmp_path, tiny_model, capsys):
    rows = [PAIRS[0], {"prompt": "a"}, {"messages": user("a")}, PAIRS[0] | {"completion": 7}]
    path = write_rows(tmp_path / "data.jsonl", [*rows, PAIRS[0] | {"prompt": "x" * 2000}])
    path.write_text(path.read_text() + "\n{oops\n")
    assert main(["finetune", str(tiny_model), str(path), f"-o={tmp_path / 'out'}"]) == 1
    faults = capsys.readouterr().err.splitlines()[1:]
    causes = {2: "completion", 3: "no assistant", 4: "string", 5: "--max-length", 7: "JSON"}
    for fault, (line, cause) in zip(faults, causes.items(), strict=True):
        assert f"line {line}: " in fault
        assert cause in fault
    assert not (tmp_path / "out").exists()


def test_another_folder_or_run_is_not_overwritten(tmp_path, tiny_model, capsys):
    tuned = tune(tiny_model, PAIRS, tmp_path)
    command = ["finetune", str(tiny_model), str(tmp_path / "data.jsonl")]
    assert (
        main([*command, f"-o={tuned}", "--epochs=9"]) == main([*command, f"-o={tiny_model}"]) == 1
    )
    errors = capsys.readouterr().err
    assert "other epochs" in errors
    assert "holds other files" in errors
