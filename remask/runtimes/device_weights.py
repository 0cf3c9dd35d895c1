"""A bundle's weights on a device, each loaded when it is first asked for."""

import numpy as np
import torch
from torch import Tensor

from remask.runtimes.device import Device
from remask.runtimes.matrices import Matrix
from remask.runtimes.network import dtype_of, to_tensor
from remask_export import Bundle
from remask_export.packed import Packed


class DeviceWeights(dict[str, Tensor]):
    """By the graph's names, in the type of the activations. It lists those loaded so far."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        self._stored, self._device, self._dtype = dict(bundle.tensors()), device, dtype_of(bundle)

    def __missing__(self, name: str) -> Tensor:
        with torch.inference_mode(False):  # FP8's gate takes gradients through them
            self[name] = self._load(name).to(self._dtype)
        return self[name]

    def has(self, name: str) -> bool:
        return name in self._stored

    def optional(self, name: str, dtype: torch.dtype | None = None) -> Tensor | None:
        if not self.has(name):
            return None
        return self._load(name).to(dtype) if dtype else self[name]

    def matrix(self, name: str) -> Matrix:
        """With its bias and adapter. The weight itself is not kept here."""
        weight, lora = f"{name}.weight", f"adapter.{name}"
        adapter = (self[f"{lora}.a"], self[f"{lora}.b"]) if self.has(f"{lora}.a") else None
        rest = None, self.optional(f"{name}.bias"), adapter
        if self.has(f"{weight}.codes"):
            codes, scales = (self._load(f"{weight}.{kind}") for kind in ("codes", "scales"))
            return Matrix(codes, *rest).with_codes(codes, scales, self._device.has_fp8_products)
        return Matrix(self._load(weight).to(self._dtype), *rest)

    def _load(self, name: str) -> Tensor:
        """A quantised checkpoint's matrix is expanded, since no GPU kernel reads its form."""
        if self.has(name):
            return to_tensor(np.array(self._stored[name])).to(self._device.torch)
        packed = Packed.from_tensors(self._stored, name)
        return torch.from_numpy(packed.values()).to(self._device.torch)
