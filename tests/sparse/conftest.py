import numpy as np
import pytest
import torch

from remask.loading.selection import choose
from tests.families.conftest import golden_engine  # noqa: F401
from tests.gpu.conftest import PretendDevice, gpus  # noqa: F401
from tests.passes import run_alone

ON_GPU = ("tensorrt", "onnxruntime-gpu")


@pytest.fixture
def logits_of(request, monkeypatch):
    """Runs passes in turn on one runtime, and gives the last one's logits."""
    monkeypatch.setattr(PretendDevice, "has_graphs", False)

    def run(model, runtime, *passes, precision="fp32"):
        if runtime in ON_GPU or precision == "fp8":
            request.getfixturevalue("gpus")
        if runtime == "kernels":
            request.getfixturevalue("interpreted")
        options = {"precision": precision, "max_context": 128, "kv_cache_mb": 4, "threads": 2}
        opened = choose(model, runtime=runtime.replace("kernels", "torch"), **options).runtime
        *_, logits = (run_alone(opened, each) for each in passes)
        return logits.float().numpy() if torch.is_tensor(logits) else np.array(logits)

    return run
