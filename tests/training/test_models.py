"""The training backend computes what transformers and the serving runtimes do, for each model."""

import numpy as np
import pytest
import torch

from remask.errors import ModelError
from remask.loading.fp8.sensitivity import measure_sensitivity
from remask.loading.models import prepare_bundle
from remask.runtimes.autograd import PaddedBatch
from remask.training.adapter_trainer import AdapterTrainer, predict
from remask.training.corpus import Example
from remask.training.trainer import load_for_training
from remask_export.adapter import Adapter
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.merging import write_merged
from tests import tiny
from tests.families.test_causal import IDS, KINDS
from tests.families.test_hybrids import TEXT_ONLY
from tests.goldens import ROOT
from tests.gpu.conftest import PretendDevice
from tests.passes import draft_pass, run_alone
from tests.probe import native_runtime
from tests.training.networks import load_network

EXAMPLE = Example(IDS[:5], IDS[5:])
TRAINED = KINDS | {"Gemma4": TEXT_ONLY["Gemma4"]}


@pytest.fixture(scope="module", params=TRAINED)
def model(request, tmp_path_factory):
    folder, body = tmp_path_factory.mktemp("model"), request.param.split()[0]
    return tiny.write_checkpoint(folder, body, **{"pad_token_id": None} | TRAINED[request.param])


def logits_of(network, **others):
    return network.logits(PaddedBatch.causal(torch.tensor(IDS), **others))[0]


def random_adapter(folder, model):
    path = tiny.write_adapter(folder, model)
    arrays = Adapter.open(path).read(Checkpoint.open(model).architecture)
    return path, arrays, {name: torch.from_numpy(array) for name, array in arrays.items()}


def test_logits_match_transformers(model):
    expected = tiny.oracle_logits(tiny.load_oracle(model), IDS)
    np.testing.assert_allclose(logits_of(load_network(model)), expected, atol=1e-3)


def test_a_step_lowers_an_adapters_loss(model):
    trainer = AdapterTrainer(load_network(model), rank=4, masks=2)
    before, after = (trainer.step([EXAMPLE], 0, 0)[0] for _ in range(2))
    assert after < before


def test_masks_beyond_the_window_are_drafted_as_they_are_served(model, tmp_path):
    path, _, adapter = random_adapter(tmp_path, model)
    draft, _, _ = predict(load_network(model), adapter, EXAMPLE, blocks=[(9, 2), (26, 3)])
    runtime = native_runtime(prepare_bundle(model, adapter=path), 1)
    served = run_alone(runtime, draft_pass(0, IDS[:27], [3]))[1:]
    np.testing.assert_allclose(draft[2:], served, atol=1e-3)


def test_a_merged_checkpoint_computes_what_was_trained(model, tmp_path):
    _, arrays, lora = random_adapter(tmp_path, model)
    (merged := tmp_path / "merged").mkdir()
    write_merged(Checkpoint.open(model), arrays, merged)
    network = load_network(model)
    found, expected = logits_of(load_network(merged)), logits_of(network, adapter=lora)
    # The merged weights are rounded to bf16, so the error is measured against the whole change.
    assert (found - expected).norm() < 0.1 * (logits_of(network) - expected).norm()


def test_an_operator_that_training_lacks_is_named():
    with pytest.raises(ModelError, match="not trained: training has no Experts operator"):
        load_for_training(Checkpoint.open(ROOT / "qwen3-moe"))


def test_fp8s_gate_can_rank_every_matrix(model):
    bundle = prepare_bundle(model, precision="bf16")
    harm = measure_sensitivity(bundle, PretendDevice(0), [IDS, IDS[:20]])
    assert harm.keys() == bundle.architecture.layer_matrices.keys()
    assert all(0 < each < np.inf for each in harm.values())
