"""`remask serve`, with a model that fails in the way that a prompt's first token names."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from remask.cli import main
from remask.runtimes.base import DeviceFault
from remask.serving import server

DEVICE_FAULT, OUT_OF_MEMORY, NAN, HANG, END_THREAD = range(249, 254)
INSTANCES = "TEST_INSTANCES"  # a variable with their number
COMMAND = [sys.executable, "-m", "tests.production.faulty"]
MODEL_PY = """
from remask.serving.generator import Generator
from tests.production.faulty import inject
inject()
class TritonPythonModel(Generator):
    pass
"""


def inject():
    from remask.loading.setup import Setup

    real = Setup.runtime.func

    class Faulty:
        def __init__(self, setup):
            self._runtime = real(setup)

        def __getattr__(self, name):
            return getattr(self._runtime, name)

        def run(self, batch):
            time.sleep(0.005)  # so that a tiny model's streams last
            firsts = batch.starts[:-1]
            marks = np.where(batch.positions[firsts] == 0, batch.input_ids[firsts], -1)
            if OUT_OF_MEMORY in marks:
                raise MemoryError
            if DEVICE_FAULT in marks:
                raise DeviceFault("the GPU failed (an illegal memory access)")
            if END_THREAD in marks:
                raise SystemExit
            time.sleep(3600 * (HANG in marks))
            logits = self._runtime.run(batch)
            logits[marks[batch.sequence[batch.logit_indices]] == NAN] = np.nan
            return logits

    Setup.runtime.func = Faulty


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        models = shutil.copytree(server.model_repository(), Path(scratch, "models"))
        (models / "generator" / "1" / "model.py").write_text(MODEL_PY)
        config = models / "generator" / "config.pbtxt"
        count = f"count: {os.environ.get(INSTANCES, 1)}"
        config.write_text(config.read_text().replace("count: 1", count))
        server.model_repository = lambda: models
        sys.exit(main())
