"""The script that `sandbox` runs: it compiles each grammar that it is sent, and drops it.

It reads a JSON string a line, and writes an empty line when it is ready for the next.
"""

import json
import re
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 2 << 20  # a quarter of a usual thread's, so that what passes here passes there


def _compile_all() -> None:
    tokenizer = LLTokenizer("byte")  # what depends on a real vocabulary has llguidance's own limits
    print(flush=True)
    for line in sys.stdin:
        lark = re.sub(r"<\[\d+\]>", "<[256]>", json.loads(line))
        LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0).compute_bitmask()
        print(flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile_all).start()
