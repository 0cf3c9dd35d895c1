"""Every name of the stand-in, and so every name that we use, is in TensorRT 11.4's own bindings."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.gpu import fake_tensorrt

# The bindings import once these exist, though nothing can be built with them.
ENTRY_POINTS = (
    *(f"createInfer{name}_INTERNAL" for name in ("Builder", "Refitter", "Runtime")),
    *(f"createNvOnnxParser{name}_INTERNAL" for name in ("", "Refitter")),
    *("getPluginRegistry", "getBuilderPluginRegistry", "getNvOnnxParserVersion"),
    "initLibNvInferPlugins",
)
FIND_MISSING = """
import functools, json, sys, tensorrt_bindings as trt
find = lambda name: functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), trt)
print(json.dumps([trt.__version__, [name for name in sys.argv[1:] if find(name) is None]]))
"""


def public_names(owner, prefix=""):
    for name, value in vars(owner).items():
        is_class = isinstance(value, type) and value.__module__ == fake_tensorrt.__name__
        if not name.startswith("_") and (prefix or is_class):
            yield prefix + name
            if is_class:
                yield from public_names(value, f"{prefix}{name}.")


@pytest.mark.skipif(
    not (importlib.util.find_spec("tensorrt_bindings") and shutil.which("cc")),
    reason="needs tensorrt-cu13-bindings and a C compiler",
)
def test_the_stand_in_has_only_real_names(tmp_path):
    source = "".join(f"void *{name}(void) {{ return 0; }}\n" for name in ENTRY_POINTS)
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / f"lib{library}.so.11"]
        subprocess.run(command, input=source, text=True, check=True)
    names = list(public_names(fake_tensorrt))
    libraries = os.pathsep.join([str(tmp_path), os.environ.get("LD_LIBRARY_PATH", "")])

    output = subprocess.check_output(
        [sys.executable, "-c", FIND_MISSING, *names, "BuilderFlag.FP16"],
        env=os.environ | {"LD_LIBRARY_PATH": libraries},
    )

    assert {"IExecutionContext.execute_async_v3", "ILogger.Severity.ERROR"} <= set(names)
    assert json.loads(output) == [fake_tensorrt.__version__, ["BuilderFlag.FP16"]]  # gone in 11
