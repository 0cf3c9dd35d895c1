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
ONLY_WITH = {
    "fp8": {"quantise"},
    "bf16": {
        "conv",
        "delta",
        "forbid",
        "penalise",
        "truncate",
        "draw",
        "report",
        "resolve",
        "accept",
    },
}
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}  # the most that a block can have
OF_GPT_OSS = {"attend", "route", "group", "matmul", "combine"}


@pytest.mark.parametrize("weights", ["bf16", "fp8", "4-bit", "mxfp4"])
@pytest.mark.parametrize("sm", SHARED_BYTES)
def test_every_kernel_compiles_at_8b_shapes(sm, weights):
    if (sm, weights) == (80, "fp8"):
        pytest.skip("Ampere has no FP8")
    positions = ["16", "32", "64", "1024"] if sm == 90 else ["16", "1024"]
    flags = f"--sm={sm}", f"--weights={weights}", "--positions", *positions
    command = [sys.executable, "-m", "benchmarks.kernel_resources", *flags]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    compiled = list(map(json.loads, output.splitlines()))

    unused = set().union(*(kernels for form, kernels in ONLY_WITH.items() if form != weights))
    expected = OF_GPT_OSS if weights == "mxfp4" else LAUNCHED - unused
    assert {each["kernel"] for each in compiled} == expected
    assert max(each["shared_bytes"] for each in compiled) <= SHARED_BYTES[sm]
    if sm == 90:
        assert [each for each in compiled if each["spilled_bytes"]] == []
        assert {each["kernel"] for each in compiled if each["wgmma"]} == {"attend", "matmul"}
