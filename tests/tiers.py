"""Marks the tests that `make test` leaves to `make test-slow`."""

from collections import defaultdict

import pytest

# These start many servers, a browser or a compiler, train, or run the GPU's code on a CPU.
SLOW = """
decoding/test_drafters.py deploy/ dflash/test_training.py engine/test_state_machine.py
evaluation/test_runs.py families/test_properties.py gateway/test_settings.py gpu/ kernels/
native/test_products.py playground/ production/ released/ serving/test_access.py
serving/test_lifecycle.py sparse/test_layers.py test_docs.py training/
"""


def mark_slow(items, root):
    """Also slow: the cases of a test that `@pytest.mark.default_cases(ID, ...)` does not name."""
    paths, by_function = [root / "tests" / name for name in SLOW.split()], defaultdict(list)
    assert all(path.exists() for path in paths), "SLOW names a file that is gone"
    for item in items:
        if any(item.path.is_relative_to(path) for path in paths):
            item.add_marker(pytest.mark.slow)
        elif item.get_closest_marker("default_cases"):
            by_function[item.function].append(item)
    for cases in by_function.values():
        for case in cases:
            if case.callspec.id not in case.get_closest_marker("default_cases").args:
                case.add_marker(pytest.mark.slow)
