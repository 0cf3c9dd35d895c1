"""The streaming model: `execute` queues requests, and a thread of its own sends the answers."""

import gc
import hmac
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from remask.api import Engine
from remask.config import EngineConfig
from remask.engine.mailbox import Mailbox
from remask.logs import LogStyle, show_our_log
from remask.serving import settings
from remask.serving.access import model_keys, proof_of_all
from remask.serving.addresses import Addresses
from remask.serving.backend import read_inputs, send, send_error, triton_family
from remask.serving.instances import Instance
from remask.serving.metrics import Metrics
from remask.serving.pools import Pools, is_quick
from remask.serving.queries import answer_query
from remask_client import Cancelled, InternalError, Unauthenticated, Unavailable, Update, wire
from remask_client.values import REQUEST_ID

log = logging.getLogger(__name__)

# Seconds between checks for disconnected clients. Each is a call to Triton's process, so with
# many requests they are further apart.
_POLL_SECONDS, _POLL_SECONDS_A_CALL, _LONGEST_POLL_SECONDS = 0.02, 0.005, 0.25


@dataclass(eq=False)
class _Call:
    sender: Any
    id: str
    is_probe: bool
    began: float = field(default_factory=time.monotonic)
    mailbox: Mailbox = field(init=False)
    cancel: Callable[[], None] = lambda: None
    streams: bool = False
    held: list[Update] = field(default_factory=list)  # until the end, if it doesn't stream
    last: Update | None = None
    first_token_seconds: float = 0.0


class Generator:
    def initialize(self, args: dict[str, str]) -> None:
        if not np.__version__.startswith("1."):
            raise RuntimeError("Triton's Python backend misreads inputs under NumPy 2: use numpy<2")
        show_our_log(LogStyle.from_environment())
        self._engine, self._keys = self._load_engine(args), model_keys()
        gc.freeze()  # or each full collection walks all of PyTorch's objects, and stalls a step
        drain_file = os.environ.get(settings.DRAIN_FILE)
        self._drain_file = Path(drain_file) if drain_file else None
        folder = os.environ.get(settings.INSTANCES_FOLDER)
        self._instance = Instance(Path(folder), args["model_instance_name"]) if folder else None
        self._metrics = Metrics(self._engine.describe(), triton_family)
        self._calls: set[_Call] = set()
        self._has_mail = threading.Event()
        self._is_closing = False
        self._pools = Pools()
        self._delivery = threading.Thread(target=self._deliver_all, name="remask-delivery")
        self._delivery.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            try:
                (values, _), fault = read_inputs(request, self._keys), None
            except Exception as error:
                values, fault = {}, error
            id_ = str(values.get("request_id") or request.request_id())
            id_ = id_ if REQUEST_ID.fullmatch(id_) else uuid.uuid4().hex
            if "query" in values:
                self._pools.submit(values, self._answer, values, request.get_response_sender(), id_)
                continue
            call = _Call(request.get_response_sender(), id_, bool(values.get("probe")))
            if not call.is_probe:
                self._metrics.arrive()  # before the drain check, or a drain could miss it
            if fault:
                self._end(call, fault)
            elif is_quick(values):
                self._take_in(values, call)
            else:
                self._pools.submit(values, self._take_in_if_wanted, values, call)
        if self._instance:
            self._instance.wait_while_busier(lambda: len(self._calls))

    def finalize(self) -> None:
        self._pools.shutdown()
        self._engine.close()
        self._is_closing = True
        self._has_mail.set()
        self._delivery.join()
        self._metrics.close()

    def _load_engine(self, args: dict[str, str]) -> Engine:
        config = EngineConfig.from_environment()
        if args["model_instance_kind"] == "GPU":
            config = replace(config, device=f"cuda:{args['model_instance_device_id']}")
        return Engine.from_config(config)

    def _answer(self, values: dict[str, Any], sender: Any, id_: str) -> None:
        try:
            if wire.read_query(values) != "metrics":
                update = answer_query(self._engine, values)
            elif not self._may_see_metrics(str(values.get("text_input"))):
                raise Unauthenticated("the metrics show all keys' use, so one key can't read them")
            elif page := Addresses.of_parent().scrape():
                update = Update(text=page, finish_reason="stop")
            else:
                raise Unavailable("Triton's metrics port doesn't answer")
            send(sender, wire.encode_update(update), final=True)
        except Exception as error:
            send_error(sender, error, id_)

    def _may_see_metrics(self, proof: str) -> bool:
        expected = proof_of_all(self._keys)
        return len(self._keys) < 2 or hmac.compare_digest(proof.encode(), expected.encode())

    def _take_in_if_wanted(self, values: dict[str, Any], call: _Call) -> None:
        if call.sender.is_cancelled():
            self._end(call, Cancelled("the request was cancelled"))
        else:
            self._take_in(values, call)

    def _take_in(self, values: dict[str, Any], call: _Call) -> None:
        try:
            if self._drain_file and self._drain_file.exists():
                raise Unavailable("the server is shutting down")
            if call.is_probe:
                call.mailbox = self._engine.probe(self._has_mail.set)
            else:
                values = {"request_id": call.id} | values
                wanted, call.streams = wire.decode_request(values, self._engine.tokenizer.can_chat)
                sequence = self._engine.submit(
                    wanted, self._has_mail.set, call.streams, call.sender.is_cancelled
                )
                call.mailbox, call.cancel = sequence.mailbox, sequence.cancel
        except Exception as error:
            self._end(call, error)
        else:
            self._calls.add(call)
            self._has_mail.set()

    def _deliver_all(self) -> None:
        polled = 0.0
        while self._calls or not self._is_closing:
            self._has_mail.wait(_POLL_SECONDS if self._calls else None)
            self._has_mail.clear()
            interval = min(len(self._calls) * _POLL_SECONDS_A_CALL, _LONGEST_POLL_SECONDS)
            if polls := time.monotonic() - polled >= max(interval, _POLL_SECONDS):
                polled = time.monotonic()
            is_aborted = polls and self._is_aborted()
            for call in self._calls.copy():
                try:
                    if is_aborted:
                        raise Unavailable(settings.STOPPED)
                    if polls and call.sender.is_cancelled():
                        call.cancel()
                    if self._deliver(call):
                        self._end(call)
                except Exception as error:
                    call.cancel()
                    self._end(call, error)
            if polls or not self._calls:
                self._metrics.show_stats(self._engine.stats())
            if self._instance:
                self._instance.show_load(len(self._calls))
                if self._engine.fault and not self._calls:  # each has had its error
                    self._instance.report_fault(self._engine.fault)

    def _is_aborted(self) -> bool:
        """The drain file is empty while requests may still finish."""
        return bool(self._drain_file and self._drain_file.exists() and self._drain_file.read_text())

    def _deliver(self, call: _Call) -> bool:
        """Send what is waiting. True once the call has had its last response."""
        if not (updates := call.mailbox.take(wait=False)):
            return False
        if call.last is None and not call.is_probe:
            call.first_token_seconds = time.monotonic() - call.began
            self._metrics.first_token(call.first_token_seconds)
        call.last = updates[-1]
        if not call.streams:
            call.held = [Update.join(call.held + updates)]
            updates = call.held if call.last.finish_reason else []
        for update in updates:
            send(call.sender, wire.encode_update(update), final=update.finish_reason is not None)
        return call.last.finish_reason is not None

    def _end(self, call: _Call, error: Exception | None = None) -> None:
        """An error's message can quote the request, so only its code is logged."""
        self._calls.discard(call)
        code = send_error(call.sender, error, call.id) if error else "ok"
        if not call.is_probe:
            last, seconds = call.last or Update(), time.monotonic() - call.began
            self._metrics.leave(code, last, seconds, call.first_token_seconds)
            log.log(
                logging.ERROR if code == InternalError.code else logging.INFO,
                f"request={call.id} code={code} prompt={last.prompt_tokens} "
                f"cached={last.cached_tokens} answer={last.completion_tokens} "
                f"passes={last.passes} seconds={seconds:.3f}",
            )
