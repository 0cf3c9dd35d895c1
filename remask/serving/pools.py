"""The threads that tokenize and compile grammars before a request joins the engine's queue."""

import re
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

# Each kind of request has its own threads, so that a slow kind delays no other.
_THREADS = {"grammar": 4, "task": 4, "long": 2, "plain": 2, "query": 2}
_THREADS["image"] = 32  # they mostly wait for the vision tower, and a bad image must not wait too
_IMAGE_PART = re.compile(r'"type"\s*:\s*"(input_)?image')
_GRAMMAR_INPUTS = {"json_schema", "regex", "choices", "tools"}
_SHORT_INPUT, _LONG_INPUT = 2**12, 2**15  # characters or token ids


class FairPool:
    """A free thread serves the tenant with the fewest jobs running. Tenants that tie take turns."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads, self._lock = ThreadPoolExecutor(threads, name), threading.Lock()
        self._jobs: dict[str, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._running = Counter[str]()

    def submit(self, tenant: str, job: Callable[[], Any]) -> Future[Any]:
        future = Future[Any]()
        with self._lock:
            self._jobs.setdefault(tenant, deque()).append((future, job))
        self._threads.submit(self._run_next)
        return future

    def shutdown(self) -> None:
        self._threads.shutdown()

    def _run_next(self) -> None:
        with self._lock:
            tenant = min(self._jobs, key=self._running.__getitem__)
            future, job = self._jobs[tenant].popleft()
            if rest := self._jobs.pop(tenant):
                self._jobs[tenant] = rest  # now the last in turn
            self._running[tenant] += 1
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            self._running -= Counter([tenant])


class Pools:
    def __init__(self) -> None:
        self._pools = {kind: FairPool(n, f"remask-{kind}") for kind, n in _THREADS.items()}

    def submit(
        self, values: Mapping[str, Any], job: Callable[..., Any], *arguments: Any
    ) -> Future[Any]:
        """`values` are the call's inputs, which give its kind and its tenant."""
        pool = self._pools[_kind(values)]
        return pool.submit(str(values.get("tenant")), partial(job, *arguments))

    def shutdown(self) -> None:
        for pool in self._pools.values():
            pool.shutdown()


def is_quick(values: Mapping[str, Any]) -> bool:
    """Whether preparing it costs no more than receiving it, so that it needs no thread."""
    return _kind(values) == "plain" and _longest(values) <= _SHORT_INPUT


def _kind(values: Mapping[str, Any]) -> str:
    if "image" in values or _IMAGE_PART.search(str(values.get("messages"))):
        return "image"
    if "query" in values:
        return "query"
    if values.keys() & _GRAMMAR_INPUTS:
        return "grammar"
    if "task" in values:
        return "task"
    return "long" if _longest(values) > _LONG_INPUT else "plain"


def _longest(values: Mapping[str, Any]) -> int:
    return max((len(v) for v in values.values() if isinstance(v, str | list | tuple)), default=0)
