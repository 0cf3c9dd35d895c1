"""How often a precision keeps the top token, over a model's own answers, in PyTorch.

FP8 is emulated there: the rounding is FP8's, and the products are in bf16.
"""

import argparse

from remask.engine.limits import GPU, Limits
from remask.loading.calibration import prepare_calibrated
from remask.loading.devices import gpus_for, open_device
from remask.loading.exercise import SEQUENCES
from remask.loading.parity import MARGINS, compare
from remask.runtimes.pytorch import TorchRuntime

# Not the tasks that FP8 is calibrated on.
_TASKS = (
    "What makes bread rise?",
    "Write a Python class for a queue of bounded size.",
    "Nora reads 18 pages a day. How many days does a book of 414 pages take her?",
    "Draft a short note that declines an invitation politely.",
    "Write a shell command that finds the ten largest files in a folder, and explain it.",
    "Compare trains and planes for a trip of 600 km.",
    "Solve 3x + 7 = 31, step by step.",
    "Give me five names for a bakery, with a slogan for each.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder")
    parser.add_argument("--reference", default="fp32")
    parser.add_argument("--precisions", nargs="+", default=["fp8"])
    parser.add_argument("--no-adapter", action="store_true", help="compare only text, no drafts")
    arguments = parser.parse_args()
    gpu = next(iter(gpus_for(None)), None)
    device, adapter = open_device(gpu), not arguments.no_adapter
    exact = prepare_calibrated(arguments.model, arguments.reference, gpu, adapter=adapter)
    limits = Limits(min(512, exact.architecture.max_positions), SEQUENCES, 0, 0, 1)
    sizes = limits.for_runtime(exact, GPU.token_budget)
    reference = TorchRuntime(exact, sizes, device)
    for precision in arguments.precisions:
        bundle = prepare_calibrated(arguments.model, precision, gpu, adapter=adapter)
        agreement = compare(exact, limits, reference, TorchRuntime(bundle, sizes, device), _TASKS)
        margin = MARGINS[precision]
        print(
            f"{precision} against {arguments.reference}, over {len(agreement.gaps)} positions: "
            f"{agreement.within(0):.1%} have the same top token, and "
            f"{agreement.within(margin):.1%} one within {margin} of the best logit"
        )


if __name__ == "__main__":
    main()
