"""Compiles llguidance grammars for one vocabulary, and makes their errors readable."""

import re
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from remask.bundle.bundle import Vocabulary
from remask.text.grammar.lark import quote, search
from remask.text.grammar.sandbox import MOST_SECONDS, TrialFailed, try_compiling
from remask_client import InvalidRequest

_LIMITS = LLParserLimits(verbose_errors=False)


class TooCostly(InvalidRequest):
    """Compiling the grammar would crash, or take too much time or memory."""


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, size: int, added: Mapping[str, int]) -> None:
        stop_ids = list(vocabulary.stop_ids) or None
        try:
            self._tokenizer = tokenizer = LLTokenizer(vocabulary.tokenizer_json, size, stop_ids)
        except ValueError as error:
            raise InvalidRequest(
                f"this model's tokenizer can't follow a grammar: {error}"
            ) from None
        self._budget = threading.local()
        self.special = {s: id_ for s, id_ in added.items() if tokenizer.is_special_token(id_)}
        # For each special token, ordinary ones that spell it.
        self.as_text = {id_: tokenizer.greedy_tokenize(s) for s, id_ in self.special.items()}

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token]).removeprefix(b"\xff")  # marks special tokens

    @contextmanager
    def for_one_request(self) -> Iterator[None]:
        """A request can take many compilations, which share one limit on this thread's time."""
        self._budget.end = time.thread_time() + MOST_SECONDS
        try:
            yield
        finally:
            del self._budget.end

    def compile(self, name: str, lark: str) -> LLMatcher:
        """Compile an untrusted grammar, after a trial in the sandbox. `name` is for errors."""
        try:
            if time.thread_time() > self._budget.end:
                raise TrialFailed(f"compiling it takes more than {MOST_SECONDS:g} s")
            try_compiling(lark)
        except TrialFailed as error:
            raise TooCostly(f"unsupported {name}: {error}") from None
        return self.compile_own(name, lark)

    def compile_own(self, name: str, lark: str) -> LLMatcher:
        """Compile a trusted grammar, and its first mask, since some errors show only there."""
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error())
            cause = " ".join(re.split(r"\n *\d+ \|", cause)[0].split())[:300]
            raise InvalidRequest(f"unsupported {name}: {cause}")
        return matcher

    def can_compile(self, name: str, lark: str) -> bool:
        try:
            return bool(self.compile(name, lark))
        except TooCostly:
            raise
        except InvalidRequest:
            return False

    def after(self, matcher: LLMatcher, text: str) -> LLMatcher | None:
        """A copy of the matcher that has consumed `text`, or None if the grammar rejects it."""
        ahead, tokens = matcher.deep_copy(), self._tokenizer.greedy_tokenize(text)
        return ahead if ahead.try_consume_tokens(tokens) == len(tokens) else None

    def only_matches_among(self, regex: str, keys: Collection[str]) -> list[str]:
        """The keys that a schema's pattern matches, if it matches no other text. Otherwise none."""
        name, matching = "patternProperties", f"start: KEY\nKEY: {search(regex)}"
        others = f"{matching} & ~({' | '.join(map(quote, keys))})"
        if self.can_compile(name, others) or not self.can_compile(name, matching):
            return []
        matcher = self.compile_own(name, matching)
        return [key for key in keys if (end := self.after(matcher, key)) and end.is_accepting()]
