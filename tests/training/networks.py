import itertools
from types import SimpleNamespace

import pytest
import torch

from remask.runtimes.autograd import Network
from remask.training import adapt, corpus
from remask_export.checkpoint.checkpoint import Checkpoint


def load_network(model):
    """In fp32, whatever the processor has."""
    checkpoint = Checkpoint.open(model)
    return Network.load(
        checkpoint.architecture, checkpoint.weights.read, torch.device("cpu"), torch.float32
    )


@pytest.fixture
def counted_time(monkeypatch):
    """Each training step and each batch of answers takes one second, on any machine."""
    monkeypatch.setattr(adapt, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr(corpus, "ANSWER_TOKENS", 64)
