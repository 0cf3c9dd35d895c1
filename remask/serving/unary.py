"""The unary model: forwards each request to the streaming one, many at once."""

import json
import threading
from typing import Any

import triton_python_backend_utils as pb_utils

from remask.serving.responses import send, send_error
from remask.serving.settings import MOST_UNARY_CALLS
from remask_client import Overloaded, errors, wire


class Unary:
    def initialize(self, args: dict[str, str]) -> None:
        self._places = threading.BoundedSemaphore(MOST_UNARY_CALLS)

    def execute(self, requests: list[Any]) -> None:
        """Returns at once, for Triton hands over no request while this runs."""
        for request in requests:
            sender = request.get_response_sender()
            try:
                forwarded = _copy(request)
                if not self._places.acquire(blocking=False):
                    raise Overloaded(f"{MOST_UNARY_CALLS} unary calls are in flight: try later")
            except Exception as error:
                send_error(sender, error)
            else:
                threading.Thread(target=self._forward, args=(forwarded, sender)).start()

    def finalize(self) -> None:
        for _ in range(MOST_UNARY_CALLS):
            self._places.acquire()

    def _forward(self, request: Any, sender: Any) -> None:
        try:
            response, *_ = request.exec(decoupled=True)
            if response.has_error():
                raise errors.from_wire(response.error().message())
            send(sender, response.output_tensors(), final=True)
        except Exception as error:
            send_error(sender, error)
        finally:
            self._places.release()


def _copy(request: Any) -> Any:
    """The same request without `stream`, so that it gets exactly one response."""
    parameters = json.loads(request.parameters() or "{}")
    return pb_utils.InferenceRequest(
        model_name=wire.STREAMING_MODEL,
        requested_output_names=list(wire.OUTPUTS),
        inputs=[
            pb_utils.Tensor(tensor.name(), tensor.as_numpy().copy())
            for tensor in request.inputs()
            if tensor.name() != "stream"
        ],
        parameters={name: value for name, value in parameters.items() if name != "stream"},
    )
