import pytest

from remask.errors import ModelError
from remask.training.hardware import load_for_training
from remask_export.checkpoint.checkpoint import Checkpoint
from tests import tiny


def test_a_model_with_a_sliding_window_is_not_trained(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    checkpoint = Checkpoint.open(tiny.write_checkpoint(tmp_path, "Qwen2", **window))
    with pytest.raises(ModelError, match=r"sliding-window.*not trained"):
        load_for_training(checkpoint)
