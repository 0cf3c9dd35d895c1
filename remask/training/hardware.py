"""Loads a checkpoint where it trains fastest."""

import ctypes
import platform

import torch

from remask.errors import ModelError
from remask.runtimes.autograd import Network
from remask_export.checkpoint.checkpoint import Checkpoint


def load_for_training(checkpoint: Checkpoint) -> Network:
    """bf16 is several times faster where the hardware has it, and far slower where not."""
    a = checkpoint.architecture
    untrainable = {
        "sliding-window attention": a.windows,
        "experts": a.experts,
        "other arithmetic than Llama's": not a.has_llamas_arithmetic,
        "quantised weights": checkpoint.weights.quantisation,
    }
    for feature, is_there in untrainable.items():
        if is_there:
            raise ModelError(
                f"{checkpoint.origin.model} has {feature}, which can be served but not trained"
            )
    _keep_freed_memory()
    if torch.cuda.is_available():
        device, is_fast = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device, is_fast = "cpu", torch.cpu._is_avx512_bf16_supported()
    dtype = torch.bfloat16 if is_fast else torch.float32
    return Network.from_checkpoint(checkpoint, torch.device(device), dtype)


def _keep_freed_memory() -> None:
    """glibc hands every large tensor back to the kernel, and a step then faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        for trim_or_mmap_threshold in (-1, -3):
            ctypes.CDLL(None).mallopt(trim_or_mmap_threshold, 1 << 30)
