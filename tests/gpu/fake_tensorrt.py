"""A stand-in for `tensorrt` that runs ONNX graphs on the CPU, at the addresses that are bound.

It asserts TensorRT's rules where the real one would misbehave in silence. Its classes take no
attribute that they don't declare, and `test_tensorrt_names` checks every public name here against
the real bindings, so code that passes on it uses only real names.
"""

import ctypes
import enum
import json
import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from tests.gpu import graphs

__version__ = "11.4.0.106"

# Faults to inject, by precision; and the precisions of the builds so far.
_faults = {}
_built = []
_SCRATCH = 4096


class ILogger:
    Severity = enum.Enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")

    def log(self, severity, msg): ...


class IStreamWriter:
    def write(self, data): ...


BuilderFlag = enum.Enum("BuilderFlag", "TF32")
ProfilingVerbosity = enum.Enum("ProfilingVerbosity", "DETAILED")
LayerInformationFormat = enum.Enum("LayerInformationFormat", "ONELINE JSON")
LayerType = enum.Enum("LayerType", "ATTENTION_INPUT")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")


class IAttention:
    __slots__ = ("decomposable",)


class ILayer:
    __slots__ = ("_attention",)
    type = LayerType.ATTENTION_INPUT


class IAttentionInputLayer(ILayer):
    __slots__ = ()
    attention = property(lambda self: self._attention)


class INetworkDefinition:
    __slots__ = ("_folder", "_layer", "_model")

    @property
    def num_layers(self):
        """Only attention is listed, as one layer."""
        return int(any(node.op_type == "Attention" for node in self._model.graph.node))

    def get_layer(self, index):
        return self._layer


class OnnxParser:
    __slots__ = ("_network",)
    num_errors = 1

    def __init__(self, network, logger):
        self._network = network

    def parse(self, model, path):
        network = self._network
        network._model, network._folder = onnx.load_from_string(model), str(Path(path).parent)
        network._layer = ILayer()
        network._layer._attention = IAttention()
        network._layer._attention.decomposable = False
        return _fault(network._model) != "parse"

    def get_error(self, index):
        return "an injected parse error"


class IOptimizationProfile:
    __slots__ = ("_bounds",)

    def __init__(self):
        self._bounds = {}

    def set_shape(self, input, min, opt, max):
        assert all(0 < a <= b <= c for a, b, c in zip(min, opt, max, strict=True))
        self._bounds[input] = min, max


class ITimingCache:
    __slots__ = ("_data",)

    def serialize(self):
        return self._data + b"."


class IBuilderConfig:
    __slots__ = ("_profiles", "profiling_verbosity")

    def __init__(self):
        self._profiles = []

    def clear_flag(self, flag): ...

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._bounds)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        cache = ITimingCache()
        cache._data = serialized_timing_cache
        return cache

    def set_timing_cache(self, cache, ignore_mismatch):
        return not cache._data.strip(b".")


class Builder:
    __slots__ = ("_logger",)

    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        assert flags == 0
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network_to_stream(self, network, config, writer):
        model, fault = network._model, _fault(network._model)
        assert all(
            p.keys() == {value.name for value in model.graph.input} for p in config._profiles
        )
        if model.graph.output[-1].name == "logits":  # the last piece
            _built.append(_precision(model))
        if fault == "build" or (fault == "unfused" and not network._layer._attention.decomposable):
            self._logger.log(ILogger.Severity.ERROR, "an injected build error")
            return False
        plan = [__version__, model.SerializeToString().hex(), network._folder, config._profiles]
        data = json.dumps(plan).encode()
        return all(writer.write(piece) == len(piece) for piece in (data[:100], data[100:]))


class Runtime:
    __slots__ = ()

    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, serialized_engine):
        version, graph, folder, profiles = json.loads(serialized_engine)
        assert version == __version__, "a stale engine was loaded"
        model = onnx.load_from_string(bytes.fromhex(graph))
        onnx.load_external_data_for_model(model, folder)
        assert not any(node.op_type == "ScatterND" for node in model.graph.node), "it copies a pool"
        return None if _fault(model) == "load" else ICudaEngine(model, profiles)


class EngineInspector:
    __slots__ = ("_layers",)

    def __init__(self, layers):
        self._layers = layers

    def get_engine_information(self, format):
        is_json = format == LayerInformationFormat.JSON
        return json.dumps({"Layers": self._layers}) if is_json else "one fused layer\n"


class ICudaEngine:
    __slots__ = (
        "__weakref__",
        "_fault",
        "_inputs",
        "_layers",
        "_profiles",
        "_run",
        "_values",
        "_weight_bytes",
        "num_io_tensors",
    )
    device_memory_size_v2 = _SCRATCH

    def __init__(self, model, profiles):
        self._profiles, self._fault = profiles, _fault(model)
        self._layers = _layers(model, widens=self._fault == "widened")
        self._weight_bytes = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
        self._inputs = [value.name for value in model.graph.input]
        self._values = {value.name: value for value in (*model.graph.input, *model.graph.output)}
        self.num_io_tensors = len(self._values)
        if _precision(model) == "fp32":
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 3
            self._run = onnxruntime.InferenceSession(model.SerializeToString(), options).run
        else:  # ONNX Runtime has no bf16 on a CPU
            self._run = ReferenceEvaluator(model).run

    def get_tensor_name(self, index):
        return list(self._values)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def create_execution_context(self, strategy):
        assert strategy == ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)

    def create_engine_inspector(self):
        return EngineInspector(self._layers)


class IExecutionContext:
    __slots__ = ("_addresses", "_axes", "_bounds", "_engine", "_has_scratch", "_shapes")

    def __init__(self, engine):
        self._engine, self._bounds, self._axes, self._has_scratch = engine, None, None, False
        self._shapes, self._addresses = {}, {}

    def set_device_memory(self, memory, size):
        assert memory % 256 == 0
        self._has_scratch = size >= _SCRATCH

    def set_optimization_profile_async(self, profile_index, stream_handle):
        assert not self._shapes, "the profile comes before the shapes"
        self._bounds = self._engine._profiles[profile_index]
        return True

    def set_input_shape(self, name, shape):
        least, most = self._bounds[name]
        self._shapes[name], self._axes = shape, None
        return all(a <= b <= c for a, b, c in zip(least, shape, most, strict=True))

    def infer_shapes(self):
        self._axes = {}
        for name, shape in self._shapes.items():
            for axis, size in zip(_shape(self._engine._values[name]), shape, strict=True):
                assert self._axes.setdefault(axis, size) == size, f"{name} disagrees on {axis}"
        return [name for name in self._engine._inputs if name not in self._shapes]

    def set_tensor_address(self, name, memory):
        assert self._axes, "the shapes come before the addresses"
        assert memory % 256 == 0, f"{name} is not aligned"
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        assert stream_handle, "the default stream can't be captured"
        return graphs.launch(self._execute)

    def _execute(self):
        engine = self._engine
        assert self._has_scratch
        arrays = {name: self._view(name) for name in engine._values}
        outputs = [name for name in arrays if name not in engine._inputs]
        assert len(set(self._addresses.values())) == len(arrays), "two tensors share memory"
        results = engine._run(outputs, {name: arrays[name] for name in engine._inputs})
        for name, result in zip(outputs, results, strict=True):
            arrays[name][...] = result
        if engine._fault == "wrong" and "logits" in arrays:
            arrays["logits"][...] = np.roll(arrays["logits"], 1, axis=1)
        return True

    def _view(self, name):
        value = self._engine._values[name]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = [self._axes.get(axis, axis) for axis in _shape(value)]
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address
        return np.frombuffer(memory(self._addresses[name]), dtype).reshape(shape)


def _layers(model, widens):
    """Its FP8 products as the inspector lists them, or their 16-bit form."""

    def layer(kind, *types):
        return {"LayerType": kind, "Inputs": [{"Format/Datatype": each} for each in types]}

    fused = [layer("gemm", "FP8", "FP8")]
    widened = [layer("kgen", "FP8"), layer("gemm", "BFloat16", "BFloat16")]
    count = sum(node.op_type == "QuantizeLinear" for node in model.graph.node)
    return (widened if widens else fused) * count


def _shape(value):
    return [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]


def _precision(model):
    """By its activations, since an fp32 graph may store its weights in 16 bits."""
    kinds, graph = onnx.TensorProto, model.graph
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    types |= {tensor.data_type for tensor in graph.initializer} & {kinds.FLOAT8E4M3FN}
    named = {kinds.FLOAT8E4M3FN: "fp8", kinds.BFLOAT16: "bf16", kinds.FLOAT16: "fp16"}
    return next((name for kind, name in named.items() if kind in types), "fp32")


def _fault(model):
    return _faults.get(_precision(model))
