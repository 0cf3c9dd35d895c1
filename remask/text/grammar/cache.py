"""Keeps compiled grammars, since agents send the same tools in every turn and `n` repeats one."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from remask_client import InvalidRequest

Compiled = TypeVar("Compiled")

_MOST_ENTRIES = 64
_MOST_SECONDS = 1.0  # a grammar's memory goes with its time to compile: up to 200 MB a second


class GrammarCache(Generic[Compiled]):
    """Callers with one key share one compilation, and its refusal too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: dict[Hashable, Future[Compiled | str]] = {}
        self._seconds: OrderedDict[Hashable, float] = OrderedDict()  # of the finished, oldest first

    def get(self, key: Hashable, compile_: Callable[[], Compiled]) -> Compiled:
        with self._lock:
            is_new = key not in self._results
            future = self._results.setdefault(key, Future())
            if key in self._seconds:
                self._seconds.move_to_end(key)
        if is_new:
            self._fill(key, future, compile_)
        if isinstance(result := future.result(), str):
            raise InvalidRequest(result)
        return result

    def _fill(
        self, key: Hashable, future: Future[Compiled | str], compile_: Callable[[], Compiled]
    ) -> None:
        began = time.thread_time()
        try:
            future.set_result(compile_())
        except InvalidRequest as error:
            future.set_result(str(error))
        except BaseException as error:
            future.set_exception(error)
            with self._lock:
                del self._results[key]
            return
        with self._lock:
            kept = self._seconds
            kept[key] = time.thread_time() - began
            while len(kept) > (1 if sum(kept.values()) > _MOST_SECONDS else _MOST_ENTRIES):
                del self._results[kept.popitem(last=False)[0]]
