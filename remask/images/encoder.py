"""Runs a bundle's vision tower beside the engine's loop, and keeps its recent results."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np

from remask.images.pictures import Picture
from remask.models.vision import Vision
from remask.runtimes.hardware import usable_cores, usable_memory

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MOST_CACHED_BYTES, _MEMORY_SHARE = 4 << 30, 16
_DECODED_AT_ONCE = 2  # the largest image takes about a gigabyte meanwhile
# Where both want a core, the tower's threads get about a quarter of it, and the model's the rest.
_NICENESS = 5

_Key = tuple[bytes, bytes]


class ImageEncoder:
    """Any thread may call `encode`. Their images take turns on the tower, a tile at a time."""

    def __init__(self, tower: Path, vision: Vision) -> None:
        self._tower, self._vision = tower, vision
        self._thread = ThreadPoolExecutor(1, "remask-tower", initializer=_lower_priority)
        self._decoding, self._lock = threading.Semaphore(_DECODED_AT_ONCE), threading.Lock()
        self._cache = OrderedDict[_Key, np.ndarray]()
        self._room = min(usable_memory() // _MEMORY_SHARE, _MOST_CACHED_BYTES)
        self._in_progress = WeakValueDictionary[_Key, threading.Lock]()
        self.encoded = 0  # images so far

    def encode(
        self, pictures: Sequence[Picture], scope: bytes, check: Callable[[], None]
    ) -> list[np.ndarray]:
        """Each picture's embeddings. Only callers with one `scope` share results.

        `check` is called before each tile, and raises if the request is no longer wanted.
        """
        found = {each.digest: self._cached((scope, each.digest)) for each in pictures}
        missing = {each.digest: each for each in pictures if found[each.digest] is None}
        # All are decoded first, so that a damaged one is refused at once.
        tiles = {digest: self._decode(each, check) for digest, each in missing.items()}
        new = {
            digest: self._encode((scope, digest), tiles.pop(digest), check) for digest in missing
        }
        known = {digest: each for digest, each in found.items() if each is not None} | new
        return [known[each.digest] for each in pictures]

    def close(self) -> None:
        self._thread.shutdown()

    def _decode(self, picture: Picture, check: Callable[[], None]) -> list[np.ndarray]:
        with self._decoding:
            check()
            return picture.tiles(self._vision)

    def _encode(self, key: _Key, tiles: list[np.ndarray], check: Callable[[], None]) -> np.ndarray:
        with self._lock:
            turn = self._in_progress.setdefault(key, threading.Lock())
        with turn:  # a call's other choices wait here, and then find the result
            if (embeddings := self._cached(key)) is not None:
                return embeddings
            parts = []
            for tile in tiles:
                check()
                parts.append(self._thread.submit(self._run, tile, check).result())
            with self._lock:
                self._cache[key] = embeddings = np.concatenate(parts)
                self._room -= embeddings.nbytes
                self.encoded += 1
                while self._room < 0:
                    self._room += self._cache.popitem(last=False)[1].nbytes
            return embeddings

    def _cached(self, key: _Key) -> np.ndarray | None:
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _run(self, tile: np.ndarray, check: Callable[[], None]) -> np.ndarray:
        check()
        return self._session.run(None, {"pixels": np.ascontiguousarray(tile)})[0]

    @cached_property
    def _session(self) -> "InferenceSession":
        """Opened for the first image, so that a server that only gets text never holds it."""
        import onnxruntime as ort  # a GPU's benchmarks run without it

        options = ort.SessionOptions()
        options.intra_op_num_threads = usable_cores()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = options.enable_cpu_mem_arena = False
        return ort.InferenceSession(self._tower, options, ["CPUExecutionProvider"])


def _lower_priority() -> None:
    """On Linux this is the thread's own, and the threads that it starts inherit it."""
    if sys.platform == "linux":
        os.nice(_NICENESS)
