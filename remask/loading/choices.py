"""The runtimes, precisions and devices that could serve a model, from the fastest down."""

from typing import NamedTuple

from remask.config import EngineConfig, SettingError
from remask.loading.devices import first_of_each_group, open_device
from remask.runtimes.hardware import FP8_CAPABILITY, Gpu
from remask.runtimes.registry import RUNTIMES, RuntimeSpec


class Choice(NamedTuple):
    runtime: str
    precision: str
    gpu: Gpu | None

    def __str__(self) -> str:
        return f"{self.runtime} in {self.precision} on {self.gpu.name if self.gpu else 'the CPU'}"

    @property
    def spec(self) -> RuntimeSpec:
        return RUNTIMES[self.runtime]

    @property
    def smaller_precisions(self) -> list[str]:
        """Those that this runtime and device offer a model that doesn't fit, the best first."""
        offered = ["int8", "int4"]
        if self.gpu:
            offered = [self.gpu.best_plain_precision]
            offered += ["fp8"] if self.gpu.capability >= FP8_CAPABILITY else []
        return [each for each in offered if each in self.spec.precisions]

    def load_libraries(self) -> None:
        """Raise if the runtime's library, PyTorch or the GPU kernels can't be loaded."""
        self.spec.load_library()
        if self.spec.for_gpu:
            open_device(self.gpu).kernels()


def choices_for(config: EngineConfig) -> list[Choice]:
    """What to try, the fastest first. A named runtime, precision or device is never replaced."""
    named = None if config.runtime == "auto" else config.runtime
    if named and named not in RUNTIMES:
        raise SettingError(f"unknown runtime {named}: use auto, {', '.join(RUNTIMES)}")
    ranks, choices = config.tensor_parallel_size or 1, []
    gpu = next(iter(first_of_each_group(config.device, ranks)), None)
    if ranks > 1 and not (named or gpu):
        named = "torch"
    may_use_cpu = config.device in (None, "cpu") and (
        named or not gpu or config.precision != "bf16"
    )
    for spec in [RUNTIMES[named]] if named else RUNTIMES.values():
        if spec.for_gpu and gpu:
            usual = config.precision or spec.default_precision
            for best in (gpu.best_precision, gpu.best_plain_precision):
                choices.append(Choice(spec.name, usual or best, gpu))
        elif may_use_cpu and (named == "torch" or not spec.for_gpu):  # PyTorch also runs on a CPU
            choices.append(Choice(spec.name, config.precision or "fp32", None))
    if not choices:
        needs = "runs only on a CPU" if gpu else "needs a GPU, and none is in use"
        raise SettingError(f"{named} {needs}: see `remask doctor`")
    reasons = {choice: choice.spec.why_not(None, config) for choice in choices}
    if not (choices := [choice for choice, reason in reasons.items() if not reason]):
        raise SettingError("; ".join(sorted(set(map(str, reasons.values())))))
    if config.batch_invariant is None:  # it is the default, unless another runtime was named
        choices = [choice for choice in choices if choice.spec.batch_invariant] or choices
    return sorted(choices, key=lambda choice: choice.precision != "fp8")
