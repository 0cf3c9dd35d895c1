"""How often a precision keeps the top token, over a model's own answers, on the `torch` runtime.

On a CPU FP8 is emulated: the rounding is FP8's, and the products are in bf16.
"""

import argparse
from typing import Any

import numpy as np

from remask.config import GPU
from remask.loading.devices import gpus_for, open_device
from remask.loading.fp8.cache import plan_fp8_cache
from remask.loading.fp8.gate import answer_for_comparison, gate_limits, prepare_calibrated
from remask.loading.parity import Recorder
from remask.logs import show_our_log
from remask.runtimes.gpu.ops import TorchRuntime

# Other tasks than those that FP8's matrices are ranked and gated on.
_TASKS = (
    "What makes bread rise?",
    "Write a Python class for a queue of bounded size.",
    "Nora reads 18 pages a day. How many days does a book of 414 pages take her?",
    "Draft a short note that declines an invitation politely.",
    "Write a shell command that finds the ten largest files in a folder, and explain it.",
    "Compare trains and planes for a trip of 600 km.",
    "Solve 3x + 7 = 31, step by step.",
    "Give me five names for a bakery, with a slogan for each.",
    "What causes the northern lights?",
    "Write a C function that reverses a linked list.",
    "Translate into Spanish: the library closes at six on Sundays. Explain the grammar.",
    "What should I pack for a week of hiking in spring?",
    "Explain compound interest, with an example.",
    "Write a poem of eight lines about rain on a tin roof.",
    "How does a hash table deal with collisions?",
    "A rectangle's perimeter is 54 cm, and it is twice as long as wide. Find its area.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder")
    parser.add_argument("--reference", default="bf16")
    parser.add_argument("--precisions", nargs="+", default=["fp8"])
    parser.add_argument("--no-adapter", action="store_true", help="compare only text, no drafts")
    parser.add_argument("--kv-cache-dtype", default="auto", help="of the precisions")
    arguments = parser.parse_args()
    show_our_log()
    gpu = next(iter(gpus_for(None)), None)
    device, adapter = open_device(gpu), not arguments.no_adapter
    exact = prepare_calibrated(arguments.model, arguments.reference, gpu, adapter=adapter)
    sizes = gate_limits(exact).for_runtime(exact, GPU.token_budget)
    bundles = [
        prepare_calibrated(arguments.model, p, gpu, adapter=adapter) for p in arguments.precisions
    ]
    recorder: Any = Recorder(TorchRuntime(exact, sizes, device), exact)
    answer_for_comparison(exact, recorder, _TASKS)
    sizes = sizes._replace(fp8_cache=arguments.kv_cache_dtype == "fp8")
    for bundle in bundles:
        scales = plan_fp8_cache(bundle, gpu).scales if sizes.fp8_cache else None
        runtime = TorchRuntime(bundle, sizes, device)
        if scales:
            runtime.set_cache_scales(np.array(scales, np.float32))
        agreement = recorder.compare(runtime)
        print(
            f"{bundle.recipe.precision} against {arguments.reference}: {agreement.same_tokens:.1%} "
            f"of {agreement.is_decisive.sum()} top tokens are the same. With unsure masks, "
            f"{agreement.within(1):.1%} are within 1.0 of the best logit"
        )


if __name__ == "__main__":
    main()
