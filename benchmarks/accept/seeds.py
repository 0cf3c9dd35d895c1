"""Whether a seed gives one text alone and under load. In the batch-invariant mode it must."""

import argparse
import sys
import time
from typing import Any

from benchmarks.gpu import add_flags, loading_options, request_for
from remask import Engine
from remask_client import Reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--crowds", type=int, nargs="+", default=[8, 24, 100], help="streams")
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()
    with Engine.load(
        max_context=arguments.max_tokens + 512, **loading_options(arguments)
    ) as engine:

        def request(seed: int) -> dict[str, Any]:
            sampling = {"seed": seed, "temperature": 0.75, "max_tokens": arguments.max_tokens}
            return request_for(engine, seed) | sampling

        began = time.perf_counter()
        alone = [engine.generate(**request(seed)) for seed in range(arguments.seeds)]
        each = (time.perf_counter() - began) / sum(reply.passes for reply in alone)
        print(f"Alone, a step takes {1e3 * each:.2f} ms")
        changed = 0
        for crowd in arguments.crowds:
            streams = [engine.stream(**request(seed)) for seed in range(max(crowd, len(alone)))]
            pairs = zip(alone, list(map(Reply.join, streams)), strict=False)
            same = sum(one.token_ids == other.token_ids for one, other in pairs)
            print(f"Among {len(streams)} streams, {same} of {len(alone)} seeds give the same text")
            changed += len(alone) - same
    sys.exit(bool(changed and engine.limits.batch_invariant))


if __name__ == "__main__":
    main()
