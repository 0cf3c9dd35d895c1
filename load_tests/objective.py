"""Our rows in Locust's statistics, and whether they meet the objective."""

import argparse
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from locust.stats import RequestStats

# Rows that stay out of Locust's total. Each has a value where Locust has milliseconds.
FIRST_TOKEN = ("first token, ms", "answer")
RATE = ("tokens/s", "answer")  # its sizes are the answers' tokens
REFUSED = ("refused, ms", "queue full")
ABANDONED = ("abandoned, ms", "keystroke")
UNFINISHED = ("unfinished, ms", "at the end")

LEAST_ANSWERS = 20  # fewer have no 95th percentile
_FLAGS = ("first_token_ms", "tokens_per_second", "refused_share")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Objective", "If one is missed, the exit status is 1.")
    group.add_argument("--first-token-ms", type=float, help="the most, at the 95th percentile")
    group.add_argument("--tokens-per-second", type=float, help="the least, for the median answer")
    group.add_argument("--refused-share", type=float, help="the most, such as 0.01")


def is_given(options: argparse.Namespace) -> bool:
    return any(getattr(options, name) is not None for name in _FLAGS)


@dataclass(frozen=True)
class Outcome:
    answers: int
    failures: int
    refusals: int
    unfinished: int
    first_token_ms: float
    stream_rate: float
    total_rate: float

    @classmethod
    def of(cls, stats: "RequestStats", seconds: float) -> "Outcome":
        first, rate = stats.get(*FIRST_TOKEN), stats.get(*RATE)
        return cls(
            rate.num_requests,
            stats.total.num_failures,
            stats.get(*REFUSED).num_requests,
            stats.get(*UNFINISHED).num_requests,
            first.get_response_time_percentile(0.95),
            rate.median_response_time,
            rate.total_content_length / seconds,
        )

    @property
    def is_enough(self) -> bool:
        """If most requests are still in flight, the answers so far are only the quickest."""
        return self.answers >= max(LEAST_ANSWERS, self.unfinished)

    def verdict(self, options: argparse.Namespace) -> tuple[bool, str]:
        """Whether the run passes, and that in words."""
        if misses := self.misses(options):
            return False, f"MISSED: {', '.join(misses)}"
        if not is_given(options):
            return True, "No objective was given"
        if not self.is_enough:
            return False, "NOT JUDGED: too few answers, so run for longer"
        return True, "Met"

    def misses(self, options: argparse.Namespace) -> list[str]:
        slowest, least = options.first_token_ms, options.tokens_per_second
        refused = self.refusals / max(self.answers + self.refusals, 1)
        checks = {
            "no answers": not self.answers,
            "failures": self.failures,
            "first token": slowest is not None and self.first_token_ms > slowest,
            "tokens/s": least is not None and self.stream_rate < least,
            "refusals": options.refused_share is not None and refused > options.refused_share,
        }
        return [name for name, is_missed in checks.items() if is_missed]

    def __str__(self) -> str:
        return (
            f"{self.answers} answers, {self.failures} failures, {self.refusals} refusals, "
            f"{self.unfinished} unfinished; "
            f"first token {self.first_token_ms:.0f} ms at p95; "
            f"{self.stream_rate:.0f} tokens/s a stream, {self.total_rate:.1f} in all"
        )
