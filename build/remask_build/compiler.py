"""From a bundle's graph to serialised engines. Most of TensorRT's calls fail without raising."""

import logging
import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import onnx_ir as ir

from remask.bundle.bundle import GRAPH_FILE, Bundle
from remask.bundle.files import replacing
from remask.program.caches import PAGE_SIZE
from remask_build.pieces import BuildError, cut, writing_pieces
from remask_export.onnx.attention import TILE_GROUPS
from remask_export.onnx.graph import graph_of

log = logging.getLogger(__name__)

DECODE, PREFILL = 0, 1

# The minimum, the optimum and the maximum size of each of a graph's named axes.
Bounds = Mapping[str, tuple[int, int, int]]


@dataclass(frozen=True)
class Profiles:
    """One optimisation profile for decoding and one for prefill.

    TensorRT chooses kernels at a profile's optimum, and sizes scratch memory for its maximum.
    """

    rows: int  # sequences in a batch
    capacity: int  # slots in a sequence
    narrow: int  # the most positions that count as decoding
    wide: int  # positions in a batch
    reads: int  # rows of logits in a batch

    def index_for(self, new: int) -> int:
        """The profile for this many positions."""
        return DECODE if new <= self.narrow else PREFILL

    def piece_bounds(self, index: int) -> Bounds:
        """For the pieces between attentions, which do not depend on `rows` or `capacity`."""
        usual, most = (32, self.narrow) if index == DECODE else (512, self.wide)
        return {"positions": _up_to(most, usual), "logit_rows": _up_to(self.reads, 32)}

    def bounds(self, index: int) -> Bounds:
        """For the whole graph: a narrow tile for each sequence, or one wide tile."""
        bounds = dict(self.piece_bounds(index))
        tiles, pages = self.rows if index == DECODE else 1, -(-self.capacity // PAGE_SIZE)
        for group in range(TILE_GROUPS):
            bounds[f"tiles_{group}"] = _up_to(tiles, 1)
            bounds[f"width_{group}"] = bounds["positions"]
            bounds[f"pages_{group}"] = _up_to(pages, 32)
        _, usual, width = bounds["positions"]
        pool = self.rows * pages * PAGE_SIZE
        bounds["embeddings"] = _up_to(1 + tiles * width, 1)
        return bounds | {"positions": _up_to(tiles * width, usual), "pool_slots": (pool,) * 3}


def _up_to(most: int, usual: int) -> tuple[int, int, int]:
    return 1, min(usual, most), most


class BuildReport(NamedTuple):
    scratch_bytes: int  # for activations, in the larger profile; 0 if the log doesn't say
    fused_attention: bool  # False for pieces, which have no attention


def compile_pieces(
    trt: Any,
    bundle: Bundle,
    profiles: Profiles,
    path: Path,
    *,
    timing_cache: Path | None = None,
    configure: Callable[[Any], None] = lambda config: None,
    progress: Callable[[str], None] = lambda status: None,
) -> BuildReport:
    """Write an engine for each piece between attentions to `path`. These are what Remask serves.

    `trt` is the `tensorrt` module, or one with its interface.
    """
    compiler = _Compiler(trt, bundle, profiles.piece_bounds, timing_cache, configure)
    pieces, scratch = [piece for piece, is_engine in cut(bundle.program()) if is_engine], 0
    with writing_pieces(path) as open_next:
        for number, piece in enumerate(pieces, 1):
            progress(f"Engine {number} of {len(pieces)}")
            report = compiler.compile(graph_of(bundle, piece), open_next)
            scratch = max(scratch, report.scratch_bytes)
    return BuildReport(scratch, fused_attention=False)


def compile_bundle(
    trt: Any,
    bundle: Bundle,
    profiles: Profiles,
    path: Path,
    *,
    timing_cache: Path | None = None,
    configure: Callable[[Any], None] = lambda config: None,
) -> BuildReport:
    """Write one engine of the whole graph to `path`.

    Remask does not serve it, because TensorRT cannot update a paged KV cache in place.
    """
    compiler = _Compiler(trt, bundle, profiles.bounds, timing_cache, configure)
    return compiler.compile(graph_of(bundle), lambda: path.open("wb"))


@dataclass(frozen=True)
class _Compiler:
    trt: Any
    bundle: Bundle
    bounds: Callable[[int], Bounds]
    timing_cache: Path | None
    configure: Callable[[Any], None]

    def compile(self, model: ir.Model, open_file: Callable[[], IO[bytes]]) -> BuildReport:
        trt, logger = self.trt, logger_for(self.trt)
        logger.lines.clear()
        logger.errors.clear()
        builder = trt.Builder(logger)
        network = builder.create_network(0)
        parser = trt.OnnxParser(network, logger)  # it holds the weights, so it outlives the build
        beside_weights = str(self.bundle.path / GRAPH_FILE)
        if not parser.parse(ir.to_proto(model).SerializeToString(), beside_weights):
            errors = "; ".join(str(parser.get_error(i)) for i in range(min(parser.num_errors, 3)))
            raise BuildError(f"TensorRT can't parse the graph: {errors}")

        config = self._config(builder, model)
        timings = _load_timings(config, self.timing_cache) if self.timing_cache else None
        self.configure(config)

        def build() -> bool:
            with open_file() as file:
                writer = _writer(trt, file)
                return bool(builder.build_serialized_network_to_stream(network, config, writer))

        built = fused = build()
        if not built and _allow_unfused_attention(trt, network):
            log.info("Trying again with unfused attention, after: %s", "; ".join(logger.errors))
            built = build()
        if not built:
            raise BuildError(f"TensorRT can't compile the graph: {'; '.join(logger.errors)}")
        if self.timing_cache and timings:
            with replacing(self.timing_cache) as unfinished:
                unfinished.write_bytes(timings.serialize())
        # An input that was dropped, with only this warning, gives wrong tokens and no error.
        if unused := [line for line in logger.lines if "Unused Input" in line]:
            raise BuildError(f"TensorRT ignores part of the graph: {unused[0]}")
        scratch = re.findall(r"Total Activation Memory: (\d+)", "\n".join(logger.lines))
        return BuildReport(max(map(int, scratch), default=0), fused)

    def _config(self, builder: Any, model: ir.Model) -> Any:
        trt, config = self.trt, builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if self.bundle.recipe.precision == "fp32":
            config.clear_flag(trt.BuilderFlag.TF32)  # which would round products to 10 bits
        for index in (DECODE, PREFILL):
            profile = _profile(builder, model, self.bounds(index))
            if config.add_optimization_profile(profile) != index:
                raise BuildError(f"TensorRT refused a profile: {'; '.join(logger_for(trt).errors)}")
        return config


def _profile(builder: Any, model: ir.Model, bounds: Bounds) -> Any:
    profile = builder.create_optimization_profile()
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


def _writer(trt: Any, file: IO[bytes]) -> Any:
    class Writer(trt.IStreamWriter):
        def write(self, data: bytes) -> int:
            return file.write(data)

    return Writer()


def _allow_unfused_attention(trt: Any, network: Any) -> bool:
    """Let TensorRT decompose attention. Returns whether the network has any."""
    layers = map(network.get_layer, range(network.num_layers))
    attentions = [layer for layer in layers if layer.type == trt.LayerType.ATTENTION_INPUT]
    for layer in attentions:
        layer.__class__ = trt.IAttentionInputLayer
        layer.attention.decomposable = True
    return bool(attentions)


@cache
def logger_for(trt: Any) -> Any:
    """TensorRT keeps the first logger of a process, and ignores later ones."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.lines: deque[str] = deque(maxlen=1000)
            self.errors: deque[str] = deque(maxlen=3)

        def log(self, severity: Any, message: str) -> None:
            kinds = trt.ILogger.Severity
            if severity != kinds.VERBOSE:
                self.lines.append(message)
                log.debug("TensorRT: %s", message)
            if severity in (kinds.ERROR, kinds.INTERNAL_ERROR):
                self.errors.append(message)

    return Logger()
