"""The streaming model: `execute` queues requests, and a thread of its own sends the answers."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from remask.engine import Engine, Mailbox
from remask.serving import settings
from remask.serving.tensors import read_inputs, send, send_error
from remask_client import Unavailable, Update, wire

_POLL_SECONDS = 0.02  # between looks at whether clients have gone: each look crosses to Triton
# These take a grammar or an alignment, which must not hold up the requests behind them.
_SLOW_INPUTS = {"json_schema", "regex", "choices", "tools", "task"}
_INTAKE_THREADS = 4


@dataclass(eq=False)
class _Call:
    sender: Any
    mailbox: Mailbox
    cancel: Callable[[], None] = lambda: None
    streams: bool = False
    held: list[Update] = field(default_factory=list)  # until the end, if it doesn't stream


class Generator:
    def initialize(self, args: dict[str, str]) -> None:
        if not np.__version__.startswith("1."):
            raise RuntimeError("Triton's Python backend misreads inputs under NumPy 2: use numpy<2")
        self._engine = self._load_engine(args)
        self._drain_file = os.environ.get(settings.DRAIN_FILE)
        self._family = pb_utils.MetricFamily(
            name=settings.IN_FLIGHT_METRIC,
            description="Requests that are queued or being answered",
            kind=pb_utils.MetricFamily.GAUGE,
        )
        self._in_flight = self._family.Metric(labels={})
        self._metric_lock = threading.Lock()
        self._calls: set[_Call] = set()
        self._has_mail = threading.Event()
        self._is_closing = False
        self._intake = ThreadPoolExecutor(_INTAKE_THREADS, "remask-intake")
        self._courier = threading.Thread(target=self._deliver_all, name="remask-courier")
        self._courier.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            self._count(1)  # before the drain check, or a drain could miss it
            try:
                values = read_inputs(request)
            except Exception as error:
                self._refuse(sender, error)
                continue
            if values.keys() & _SLOW_INPUTS:
                self._intake.submit(self._take_in, values, sender)
            else:
                self._take_in(values, sender)

    def finalize(self) -> None:
        self._intake.shutdown()
        self._engine.close()
        self._is_closing = True
        self._has_mail.set()
        self._courier.join()
        del self._in_flight, self._family  # in this order, and now: later the backend crashes

    def _load_engine(self, args: dict[str, str]) -> Engine:
        options = settings.from_environment()
        if args["model_instance_kind"] == "GPU":
            options["device"] = f"cuda:{args['model_instance_device_id']}"
        return Engine.load(**options)

    def _count(self, change: int) -> None:
        with self._metric_lock:  # two threads in one metric corrupt Triton's shared memory
            self._in_flight.increment(change)

    def _take_in(self, values: dict[str, Any], sender: Any) -> None:
        try:
            self._calls.add(self._submit(values, sender))
            self._has_mail.set()
        except Exception as error:
            self._refuse(sender, error)

    def _refuse(self, sender: Any, error: Exception) -> None:
        send_error(sender, error)
        self._count(-1)

    def _submit(self, values: dict[str, Any], sender: Any) -> _Call:
        if self._drain_file and Path(self._drain_file).exists():
            raise Unavailable("the server is shutting down")
        if values.get("probe"):
            return _Call(sender, self._engine.probe(self._has_mail.set))
        wanted, streams = wire.decode_request(values, self._engine.codec.can_chat)
        job = self._engine.submit(wanted, self._has_mail.set)
        return _Call(sender, job.mailbox, job.cancel, streams)

    def _deliver_all(self) -> None:
        polled = 0.0
        while self._calls or not self._is_closing:
            self._has_mail.wait(_POLL_SECONDS if self._calls else None)
            self._has_mail.clear()
            if polls := time.monotonic() - polled >= _POLL_SECONDS:
                polled = time.monotonic()
            for call in self._calls.copy():
                try:
                    if polls and call.sender.is_cancelled():
                        call.cancel()
                    is_done = self._deliver(call)
                except Exception as error:
                    call.cancel()
                    send_error(call.sender, error)
                    is_done = True
                if is_done:
                    self._calls.remove(call)
                    self._count(-1)

    def _deliver(self, call: _Call) -> bool:
        """Send what is waiting. True once the call has had its last response."""
        updates = call.mailbox.take(wait=False)
        is_done = bool(updates and updates[-1].finish_reason)
        if updates and not call.streams:
            call.held = [Update.join(call.held + updates)]
            updates = call.held if is_done else []
        for update in updates:
            send(call.sender, wire.encode_update(update), final=update.finish_reason is not None)
        return is_done
