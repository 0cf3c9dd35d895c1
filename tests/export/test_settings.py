import json
import shutil

import numpy as np
import pytest

from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.merging import write_merged
from tests.goldens import ROOT


def copy_of(family, folder, **changes):
    shutil.copytree(ROOT / family, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint.open(folder)


@pytest.mark.parametrize(("base", "size"), [("SDAR-b16", 16), ("SDAR", 4)])
def test_a_fine_tune_has_its_bases_block_size_whatever_its_folders_name(tmp_path, base, size):
    checkpoint = copy_of("sdar", tmp_path / base, block_size=None)
    outputs, inputs = checkpoint.architecture.layer_matrices["layers.0.qkv"]
    lora = {"layers.0.qkv.a": np.ones((1, inputs)), "layers.0.qkv.b": np.zeros((outputs, 1))}
    for name in ("tuned-b8", "tuned-again"):
        (tmp_path / name).mkdir()
        write_merged(checkpoint, lora, tmp_path / name)
        checkpoint = Checkpoint.open(tmp_path / name)
        assert checkpoint.decoding.block_size == size


@pytest.mark.parametrize(("original", "context"), [(1024, 4096), (128, 1024)])
def test_yarn_lengthens_the_context_and_never_shortens_it(tmp_path, original, context):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": original}
    checkpoint = copy_of("qwen3-moe", tmp_path / "model", rope_scaling=yarn)
    assert checkpoint.architecture.max_positions == context
