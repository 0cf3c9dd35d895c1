"""A stand-in for CUDA graphs, which records calls on tensors and replays them without the Python.

So, as on a GPU, a replay keeps the addresses and the host's values from the time of its capture.
"""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_current = threading.local()


class Graph(TorchDispatchMode):
    def __init__(self, launch):
        super().__init__()
        self._calls, _current.graph = [], self
        try:
            with self:
                launch()
        finally:
            _current.graph = None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = self.record(function, args, kwargs or {})
        assert all(map(torch.is_tensor, tree_leaves(result))), f"{function} waits for the device"
        return result

    def record(self, function, args, kwargs):
        with torch._C._DisableTorchDispatch():
            result = function(*args, **kwargs)
            # An alias keeps its memory, even if the tensor is pointed elsewhere later.
            aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
        self._calls.append((function, *aliases))
        return result

    def replay(self):
        for function, args, kwargs, recorded in self._calls:
            results = tree_leaves(function(*args, **kwargs))
            for old, new in zip(tree_leaves(recorded), results, strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def is_capturing():
    return getattr(_current, "graph", None) is not None


def launch(kernel, *args):
    """Run a kernel or a TensorRT engine. A graph records that as one call."""
    return _current.graph.record(kernel, args, {}) if is_capturing() else kernel(*args)
