"""Triton's gRPC API, for callers with a key. Messages pass through as bytes.

No metadata but the key is passed on, since the header `triton_grpc_error` can crash Triton 2.51.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import grpc

from remask.serving.access import check_key
from remask_client import Unauthenticated, wire
from remask_client.grpc_transport import STREAM_METHOD, open_channel

_HEALTH = {
    "/grpc.health.v1.Health/Check",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
    "/inference.GRPCInferenceService/ModelReady",
}


class GrpcProxy(grpc.GenericRpcHandler):
    """Make it inside the event loop."""

    def __init__(self, triton_address: str, keys: Sequence[str]) -> None:
        self._channel, self._keys = open_channel(grpc.aio, triton_address, False), keys

    def service(self, details: Any) -> Any:
        """Every call is taken as a stream, so that its key is checked before it is read."""
        return grpc.stream_stream_rpc_method_handler(partial(self._relay, details.method))

    async def close(self) -> None:
        await self._channel.close()

    async def _relay(self, method: str, requests: Any, context: Any) -> None:
        try:
            keys = () if method in _HEALTH else self._keys
            key = check_key(keys, dict(context.invocation_metadata()))
        except Unauthenticated as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        metadata = tuple(wire.key_header(key).items())
        if method == STREAM_METHOD:
            call = self._channel.stream_stream(method)(requests, metadata=metadata)
        else:
            call = self._channel.unary_stream(method)(await anext(requests, b""), metadata=metadata)
        try:
            async for message in call:
                await context.write(message)
        except grpc.RpcError as error:
            await context.abort(error.code(), error.details() or "")
        finally:
            call.cancel()
