"""An engine's metrics. Triton's own don't see what a decoupled model does."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, get_args

from remask.decoding.drafters.counts import ADAPTER, COPY, DRAFTER
from remask.program.caches import PAGE_SIZE
from remask.serving.settings import IN_FLIGHT_METRIC
from remask_client import Update
from remask_client.errors import CODES
from remask_client.reply import FinishReason

_SECONDS = [0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160]
_TOKENS_A_PASS = [1, 1.25, 1.5, 2, 3, 4, 6, 8, 16, 32]
_TOKEN_SECONDS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5]
_LENGTHS = [1, 4, 16, 64, 256, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072]
_FACTS = ("model", "revision", "family", "runtime", "precision")

# Makes the series for some labels, with `increment`, `set` or `observe`, as its kind allows.
Family = Callable[[Mapping[str, str]], Any]


class Metrics:
    """The engines of several GPUs share each metric, so gauges move by their changes."""

    def __init__(self, facts: Mapping[str, Any], new_family: Callable[..., Family]) -> None:
        self._lock = threading.Lock()  # two threads in one metric corrupt Triton's shared memory
        self._new_family = new_family
        self._families: dict[str, Family] = {}
        self._metrics: dict[str, Any] = {}
        self._shown: dict[str, int] = {}
        add = self._add
        add("in_flight", IN_FLIGHT_METRIC, "GAUGE", "Requests taken in and not yet answered")
        add("waiting", "remask_requests_waiting", "GAUGE", "Requests queued, or preempted")
        add("running", "remask_requests_running", "GAUGE", "Requests that hold KV cache pages")
        add("rows", "remask_rows", "GAUGE", "Requests that can run at once")
        add("started", "remask_start_time_seconds", "GAUGE", "When the model was loaded")
        for key, meaning in (
            ("kv_cache_pages", f"Pages of {PAGE_SIZE} tokens in the KV cache's pool"),
            ("kv_cache_pages_used", "Pages that running requests hold"),
            ("kv_cache_pages_cached", "Pages that only the prefix cache holds"),
        ):
            add(key, f"remask_{key}", "GAUGE", meaning)
        labels = {name: str(facts[name]) for name in _FACTS}
        add("info", "remask_model_info", "GAUGE", "What is being served", labels)
        for code in ("ok", *CODES):
            add(code, "remask_requests_total", "COUNTER", "Requests, by outcome", {"code": code})
        for reason in get_args(FinishReason):
            meaning = "Whole answers, by finish reason"
            add(reason, "remask_finished_total", "COUNTER", meaning, {"reason": reason})
        for key, meaning in (
            ("prompt_tokens", "Tokens in prompts"),
            ("cached_tokens", "Tokens in prompts that came from the prefix cache"),
            ("completion_tokens", "Tokens in answers"),
            ("passes", "Passes, counted for each request in them"),
            ("prefix_cache_queries", "Tokens looked up in the prefix cache, after preemption too"),
            ("prefix_cache_hits", "Tokens found in the prefix cache"),
            ("images_encoded", "Images that the vision tower ran on, since no cache had them"),
            ("preemptions", "Times that a request gave up its pages, to be recomputed later"),
            ("steps", "Steps of the engine"),
            ("drafter_stops", "Times that the drafter was stopped, since it didn't pay"),
        ):
            add(key, f"remask_{key}_total", "COUNTER", meaning)
        sources = {DRAFTER: facts["drafter"] or "none", COPY: COPY, ADAPTER: ADAPTER}
        for key, meaning in (
            ("drafts", "Passes that verified a draft, counted for each request in them"),
            ("draft_tokens", "Draft tokens that were verified"),
            ("accepted_tokens", "Draft tokens that were accepted"),
        ):
            name = f"remask_spec_decode_num_{key}_total"
            for source, label in sources.items():
                add(f"{source}_{key}", name, "COUNTER", meaning, {"drafter": label})
        for key, meaning, buckets in (
            ("first_token_seconds", "From arrival to the first token", _SECONDS),
            ("request_seconds", "From arrival to the end of a whole answer", _SECONDS),
            ("tokens_per_pass", "Of each whole answer", _TOKENS_A_PASS),
            ("queue_seconds", "From arrival in the queue to the first pass", _SECONDS),
            ("time_per_token_seconds", "An answer's mean, after its first token", _TOKEN_SECONDS),
            ("request_prompt_tokens", "The length of each answered prompt", _LENGTHS),
            ("request_completion_tokens", "The length of each whole answer", _LENGTHS),
        ):
            add(key, f"remask_{key}", "HISTOGRAM", meaning, buckets=buckets)
        self._metrics["rows"].increment(facts["max_batch"])
        self._metrics["started"].set(time.time())
        self._metrics["info"].set(1)

    def arrive(self) -> None:
        with self._lock:
            self._metrics["in_flight"].increment(1)

    def first_token(self, seconds: float) -> None:
        with self._lock:
            self._metrics["first_token_seconds"].observe(seconds)

    def leave(self, code: str, last: Update, seconds: float, first_token_seconds: float) -> None:
        with self._lock:
            self._metrics[code].increment(1)
            for key in ("prompt_tokens", "cached_tokens", "completion_tokens", "passes"):
                self._metrics[key].increment(getattr(last, key))
            if code == "ok" and last.finish_reason:
                self._metrics[last.finish_reason].increment(1)
                self._metrics["queue_seconds"].observe(last.queue_seconds)
                self._metrics["request_prompt_tokens"].observe(last.prompt_tokens)
                self._metrics["request_completion_tokens"].observe(last.completion_tokens)
                if last.completion_tokens > 1:
                    each = (seconds - first_token_seconds) / (last.completion_tokens - 1)
                    self._metrics["time_per_token_seconds"].observe(each)
                self._metrics["request_seconds"].observe(seconds)
                if last.passes:
                    self._metrics["tokens_per_pass"].observe(last.tokens_per_pass)
            self._metrics["in_flight"].increment(-1)

    def show_stats(self, stats: dict[str, int]) -> None:
        """Publish the counts from `Engine.stats`."""
        with self._lock:
            for key, count in stats.items():
                if change := count - self._shown.get(key, 0):
                    self._metrics[key].increment(change)
            self._shown = stats

    def close(self) -> None:
        """Free the series, then their families. If left until unloading, the backend crashes."""
        self._metrics.clear()
        self._families.clear()

    def _add(
        self,
        key: str,
        name: str,
        kind: str,
        meaning: str,
        labels: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if name not in self._families:
            self._families[name] = self._new_family(name, kind, meaning, labels or {}, **options)
        self._metrics[key] = self._families[name](labels or {})
