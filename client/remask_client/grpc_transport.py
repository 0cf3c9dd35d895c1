"""gRPC, on tritonclient's stubs: a stream for each request, so each can be cancelled alone."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor, triton_to_np_dtype

from remask_client import errors, wire

Values = dict[str, Any]

STREAM_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"

_OPTIONS = [
    ("grpc.max_reconnect_backoff_ms", 1000),  # or a restarted server could wait two minutes
    # For a host that has vanished: the time for a connection, and for a write to be acknowledged.
    ("grpc.min_reconnect_backoff_ms", 5000),
    ("grpc.keepalive_timeout_ms", 15000),
    ("grpc.keepalive_time_ms", 310000),  # Triton hangs up on clients that ping within 5 minutes
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # as over HTTP, where `http_proxy` is not read either
]
_ERRORS = {
    grpc.StatusCode.DEADLINE_EXCEEDED: errors.DeadlineExceeded,
    grpc.StatusCode.UNAUTHENTICATED: errors.Unauthenticated,
    grpc.StatusCode.UNAVAILABLE: errors.Unavailable,
    grpc.StatusCode.CANCELLED: errors.Unavailable,  # by the server: we never read our own
}


class GrpcTransport:
    def __init__(self, address: str, secure: bool) -> None:
        self._channel = open_channel(grpc, address, secure)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def call(
        self, values: Values, timeout: float, api_key: str = ""
    ) -> Generator[Values, None, None]:
        messages, metadata = iter([_to_message(values)]), tuple(wire.key_header(api_key).items())
        call = self._stub.ModelStreamInfer(messages, timeout=timeout, metadata=metadata)
        try:
            yield from map(_from_message, call)
        except grpc.RpcError as error:
            raise _translate(error) from error
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()


class AsyncGrpcTransport:
    def __init__(self, address: str, secure: bool) -> None:
        self._target = address, secure
        self._channel: Any = None  # opened on first use, inside the caller's event loop

    async def call(
        self, values: Values, timeout: float | None, api_key: str = ""
    ) -> AsyncGenerator[Values, None]:
        if self._channel is None:
            self._channel = open_channel(grpc.aio, *self._target)
        # On the wire this is a stream of one request. With an iterator of requests, a refusal that
        # comes before the write has ended would lose its status.
        infer = (channel := self._channel).unary_stream(
            STREAM_METHOD,
            service_pb2.ModelInferRequest.SerializeToString,
            service_pb2.ModelStreamInferResponse.FromString,
        )
        metadata = tuple(wire.key_header(api_key).items())
        call = infer(_to_message(values), timeout=timeout, metadata=metadata)
        try:
            async for message in call:
                yield _from_message(message)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if channel is self._channel or (task and task.cancelling()):
                raise
            raise errors.Unavailable("the client was closed") from None
        except grpc.RpcError as error:
            raise _translate(error) from error
        finally:
            call.cancel()

    async def close(self) -> None:
        """Calls in flight end with `Unavailable`. A later call connects again."""
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close()


def open_channel(api: Any, address: str, secure: bool) -> Any:
    if secure:
        return api.secure_channel(address, grpc.ssl_channel_credentials(), _OPTIONS)
    return api.insecure_channel(address, _OPTIONS)


def _to_message(values: Values) -> Any:
    message = service_pb2.ModelInferRequest(model_name=wire.STREAMING_MODEL)
    for name, value in values.items():
        tensor = wire.INPUTS[name]
        array = wire.to_array(tensor, value)
        message.inputs.add(name=name, datatype=tensor.datatype, shape=array.shape)
        is_text = tensor.datatype == "BYTES"
        content = serialize_byte_tensor(array).item() if is_text and array.size else array.tobytes()
        message.raw_input_contents.append(content)
    return message


def _from_message(message: Any) -> Values:
    if message.error_message:
        raise errors.from_wire(message.error_message)
    response, values = message.infer_response, {}
    for output, content in zip(response.outputs, response.raw_output_contents, strict=True):
        if output.name not in wire.OUTPUTS:  # from a newer server
            continue
        if output.datatype == "BYTES":
            array = deserialize_bytes_tensor(content)
        else:
            array = np.frombuffer(content, triton_to_np_dtype(output.datatype))
        values[output.name] = wire.from_array(output.name, wire.OUTPUTS[output.name], array)
    return values


def _translate(error: Any) -> errors.RemaskError:
    return _ERRORS.get(error.code(), errors.InternalError)(error.details())
