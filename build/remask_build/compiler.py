"""From a bundle's graph to a serialised engine. Most of TensorRT's calls fail without raising."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import onnx_ir as ir

from remask_build.messages import logger_for, progress_monitor
from remask_build.profiles import DECODE, PREFILL, Profiles
from remask_export import Bundle, ModelError
from remask_export.files import replacing
from remask_export.graph import GRAPH_FILE


class BuildError(ModelError):
    """An engine could not be built, or was rejected."""


class BuildReport(NamedTuple):
    scratch_bytes: int  # for activations, in the larger profile; 0 if the log doesn't say
    fused_attention: bool


def compile_bundle(
    trt: Any,
    bundle: Bundle,
    profiles: Profiles,
    path: Path,
    *,
    timing_cache: Path | None = None,
    configure: Callable[[Any], None] = lambda config: None,
    progress: Callable[[str], None] = lambda status: None,
) -> BuildReport:
    """Write the engine to `path`. `trt` is the `tensorrt` module, or one with its interface."""
    logger = logger_for(trt)
    logger.lines.clear()
    logger.errors.clear()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)  # it holds the weights, so it must outlive the build
    graph = _with_capacity(bundle, profiles.capacity)
    if not parser.parse(ir.to_proto(graph).SerializeToString(), str(bundle.path / GRAPH_FILE)):
        errors = "; ".join(str(parser.get_error(i)) for i in range(min(parser.num_errors, 3)))
        raise BuildError(f"TensorRT can't parse the graph: {errors}")

    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if bundle.recipe.precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)  # which would round products to 10 bits
    config.progress_monitor = monitor = progress_monitor(trt, progress)
    for index in (DECODE, PREFILL):
        if config.add_optimization_profile(_profile(builder, graph, profiles, index)) != index:
            raise BuildError(f"TensorRT refused a profile: {'; '.join(logger.errors)}")
    timings = _load_timings(config, timing_cache) if timing_cache else None
    configure(config)

    def build() -> bool:
        with path.open("wb") as file:
            return bool(
                builder.build_serialized_network_to_stream(network, config, _writer(trt, file))
            )

    if not (fused := build()):
        progress(f"Trying again with unfused attention, after: {'; '.join(logger.errors)}")
        _allow_unfused_attention(trt, network)
        if not build():
            raise BuildError(f"TensorRT can't compile the graph: {'; '.join(logger.errors)}")
    del monitor
    if timing_cache and timings:
        with replacing(timing_cache) as partial:
            partial.write_bytes(timings.serialize())
    # An input that was dropped, with only this warning, gives wrong tokens and no error.
    if unused := [line for line in logger.lines if "Unused Input" in line]:
        raise BuildError(f"TensorRT ignores part of the graph: {unused[0]}")
    scratch = re.findall(r"Total Activation Memory: (\d+)", "\n".join(logger.lines))
    return BuildReport(max(map(int, scratch), default=0), fused)


def _with_capacity(bundle: Bundle, capacity: int) -> ir.Model:
    """TensorRT updates a cache in place only if its capacity is a constant."""
    model = ir.load(bundle.path / GRAPH_FILE)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape(
            capacity if axis == "capacity" else axis for axis in value.shape or ()
        )
    return model


def _profile(builder: Any, model: ir.Model, profiles: Profiles, index: int) -> Any:
    profile, bounds = builder.create_optimization_profile(), profiles.bounds(index)
    for value in model.graph.inputs:
        axes = [(n, n, n) if isinstance(n, int) else bounds[str(n)] for n in value.shape or ()]
        profile.set_shape(value.name, *zip(*axes, strict=True))
    return profile


def _load_timings(config: Any, path: Path) -> Any:
    """A cache that is damaged, or from another device, gives way to an empty one."""
    for stored in (path.read_bytes() if path.exists() else b"", b""):
        timings = config.create_timing_cache(stored)
        if timings and config.set_timing_cache(timings, False):
            return timings
    return None


def _writer(trt: Any, file: BinaryIO) -> Any:
    class Writer(trt.IStreamWriter):
        def write(self, data: bytes) -> int:
            return file.write(data)

    return Writer()


def _allow_unfused_attention(trt: Any, network: Any) -> None:
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True
