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
SHARED_BYTES = 227 << 10  # the most that a block can have


def test_every_kernel_compiles_for_an_h100_at_8b_shapes():
    command = [sys.executable, "-m", "benchmarks.kernel_resources", "--sm=90"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    compiled = list(map(json.loads, output.splitlines()))

    assert {each["kernel"] for each in compiled} == LAUNCHED
    assert any(each["fp8"] for each in compiled)
    assert max(each["shared_bytes"] for each in compiled) <= SHARED_BYTES
    assert [each for each in compiled if each["spilled_bytes"]] == []
    with_wgmma = {each["kernel"] for each in compiled if each["wgmma"]}
    assert with_wgmma == {"attend", "matmul", "multiply_experts"}
