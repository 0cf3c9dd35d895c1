"""Triton's real compiler, in a process without the interpreter."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from remask.runtimes import kernels

pytest.importorskip("triton", reason="Triton is only for Linux")

SOURCES = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
LAUNCHED = set(re.findall(r"common\.launch\(\s*(\w+),", SOURCES))
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}  # the most that a block can have


@pytest.mark.parametrize("sm", SHARED_BYTES)
@pytest.mark.default_cases("90")
def test_every_kernel_compiles_at_8b_shapes(sm):
    command = [sys.executable, "-m", "benchmarks.kernel_resources", f"--sm={sm}"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    compiled = list(map(json.loads, output.splitlines()))

    assert {each["kernel"] for each in compiled} == LAUNCHED - {"quantise" if sm == 80 else ""}
    assert any(each["fp8"] for each in compiled) == (sm != 80)
    assert max(each["shared_bytes"] for each in compiled) <= SHARED_BYTES[sm]
    if sm == 90:
        assert [each for each in compiled if each["spilled_bytes"]] == []
        assert {each["kernel"] for each in compiled if each["wgmma"]} == {
            "attend",
            "matmul",
            "multiply_experts",
        }
