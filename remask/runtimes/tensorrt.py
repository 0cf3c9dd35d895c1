"""TensorRT, with each cache output at its input's address. Its calls fail without raising."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from remask.runtimes.base import NARROW, Extent
from remask.runtimes.buffered import BufferedRuntime
from remask.runtimes.device import Device, Launch
from remask_build import BuildError, Profiles
from remask_build.messages import logger_for
from remask_export import Bundle


def profiles_for(extent: Extent) -> Profiles:
    return Profiles(extent.rows, extent.capacity, NARROW, extent.widest, extent.positions)


class TensorRTRuntime(BufferedRuntime):
    name = "tensorrt"

    def __init__(
        self, trt: Any, path: Path, bundle: Bundle, extent: Extent, device: Device
    ) -> None:
        """`extent` may have fewer rows than the engine was built for, but is otherwise the same."""
        self._trt, self._logger, self._profiles = trt, logger_for(trt), profiles_for(extent)
        with device.active():
            self._runtime = trt.Runtime(self._logger)  # it must outlive the engine
            self.engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            if self.engine is None:
                raise BuildError(f"TensorRT can't load {path}: {'; '.join(self._logger.errors)}")
            # Passes never overlap, so all contexts share this.
            self._scratch = device.zeros(max(self.engine.device_memory_size_v2, 1))
        super().__init__(bundle, extent, device)
        self._names = list(map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)))
        for name, updated in self._cache_names:
            if self.engine.get_aliased_input_tensor(updated) != name:
                raise BuildError(f"the engine doesn't update {name} in place")

    def __str__(self) -> str:
        """Which kernels TensorRT chose shows whether attention is fused, or copies the cache."""
        inspector = self.engine.create_engine_inspector()
        layers = inspector.get_engine_information(self._trt.LayerInformationFormat.ONELINE)
        return f"{layers.strip()}\nScratch memory: {len(self._scratch) >> 20} MiB"

    def _bind(self, tensors: Mapping[str, Tensor]) -> Launch:
        """A context for each bucket, since a captured graph freezes its context's state."""
        trt, stream = self._trt, self.device.stream_handle
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self.engine.create_execution_context(strategy)
        self._check(context is not None, "create a context")
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        profile = self._profiles.index_for(tensors["input_ids"].shape[1])
        self._check(context.set_optimization_profile_async(profile, stream), "choose a profile")
        for name in self._names:
            if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self._check(
                    context.set_input_shape(name, tuple(tensors[name].shape)), f"shape {name}"
                )
        self._check(not context.infer_shapes(), "infer the shapes")
        for name in self._names:
            self._check(context.set_tensor_address(name, tensors[name].data_ptr()), f"bind {name}")
        return lambda: self._check(context.execute_async_v3(stream), "run a pass")

    def _check(self, succeeded: bool, what: str) -> None:
        if not succeeded:
            raise RuntimeError(f"TensorRT failed to {what}: {'; '.join(self._logger.errors)}")
