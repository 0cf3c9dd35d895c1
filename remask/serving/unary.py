"""The unary model: forwards each request to the streaming one, over the server's own gRPC port.

Triton's in-process calls (BLS) would be the usual way. In version 2.51 they can't be
cancelled, and fifty at once crashed this process: a backend thread frees arrays without the GIL.
"""

import asyncio
from typing import Any

from remask.serving.access import model_keys
from remask.serving.addresses import Addresses, local_host
from remask.serving.backend import read_inputs, send, send_error
from remask.serving.background import BackgroundLoop
from remask_client import Cancelled, Unavailable, wire
from remask_client.grpc_transport import AsyncGrpcTransport
from remask_client.values import REQUEST_ID, read_text

_POLL_SECONDS = 0.05  # between looks at whether a client has gone


class Unary:
    def initialize(self, args: dict[str, str]) -> None:
        own, self._keys = Addresses.of_parent(), model_keys()
        self._transport = AsyncGrpcTransport(f"{local_host(own.host)}:{own.grpc}", secure=False)
        self._loop = BackgroundLoop()

    def execute(self, requests: list[Any]) -> None:
        """Returns at once, for Triton hands over no request while this runs."""
        for request in requests:
            sender = request.get_response_sender()
            try:
                values, key = read_inputs(request, self._keys)
                if REQUEST_ID.fullmatch(request.request_id()):
                    values.setdefault("request_id", request.request_id())
                values = _forwardable(values)
            except Exception as error:
                send_error(sender, error)
            else:
                self._loop.submit(self._answer(values, key, sender))

    def finalize(self) -> None:
        self._loop.submit(self._transport.close()).result()
        self._loop.close()

    async def _answer(self, values: dict[str, Any], key: str, sender: Any) -> None:
        call = asyncio.create_task(self._ask(values, key))
        try:
            while not (await asyncio.wait([call], timeout=_POLL_SECONDS))[0]:
                if sender.is_cancelled():
                    raise Cancelled("the request was cancelled")
            send(sender, call.result(), final=True)
        except Exception as error:
            call.cancel()
            send_error(sender, error)

    async def _ask(self, values: dict[str, Any], key: str) -> dict[str, Any]:
        responses = [response async for response in self._transport.call(values, None, key)]
        if not responses:
            raise Unavailable("the server is shutting down")
        return responses[0]


def _forwardable(values: dict[str, Any]) -> dict[str, Any]:
    """Check a call, and rewrite it as inputs that ask the streaming model for one response."""
    if values.get("probe"):
        return wire.PROBE
    query = wire.read_query(values) if "query" in values else None
    if query == "tokenize_bare":
        return {"query": query, "text_input": read_text("text_input", values.get("text_input"))}
    if query and query != "tokenize":
        return wire.detokenize_query(values.get("input_ids", ()), query)
    # Whether `text_input` is a chat's turn is for the other model to say, unless it must be one.
    request, _ = wire.decode_request(values, can_chat=bool(values.keys() & {"tools", "task"}))
    forwarded = wire.encode_request(request, stream=False)
    if "text_input" in forwarded:
        forwarded["raw"] = values.get("raw", False)
    return forwarded | ({"query": query} if query else {})
