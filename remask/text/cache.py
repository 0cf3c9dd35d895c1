"""Keeps recent grammars and prompts, which agents' turns and a call's choices repeat."""

import copy
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from remask_client import InvalidRequest

Result = TypeVar("Result")

_MOST_ENTRIES = 64
_MOST_SECONDS = 1.0  # of all entries' computing: their memory grows with it, by up to 200 MB/s


class ResultCache(Generic[Result]):
    """Callers with the same key share one computation, and its `InvalidRequest` too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: dict[Hashable, Future[Result | InvalidRequest]] = {}
        self._seconds: OrderedDict[Hashable, float] = OrderedDict()  # of the finished, oldest first

    def get(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        with self._lock:
            is_new = key not in self._results
            future = self._results.setdefault(key, Future())
            if key in self._seconds:
                self._seconds.move_to_end(key)
        if is_new:
            self._fill(key, future, compute)
        if isinstance(result := future.result(), InvalidRequest):
            raise copy.copy(result)
        return result

    def _fill(
        self, key: Hashable, future: Future[Result | InvalidRequest], compute: Callable[[], Result]
    ) -> None:
        began = time.thread_time()
        try:
            future.set_result(compute())
        except InvalidRequest as error:
            future.set_result(copy.copy(error))  # a copy keeps no traceback alive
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
