"""Requests, responses and metrics through Triton's Python backend. Imports only inside Triton."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from remask.serving.access import check_key, tenant_of
from remask.serving.metrics import Family
from remask_client import InternalError, RemaskError, wire

log = logging.getLogger(__name__)

# Triton turns these into statuses on /infer and unary gRPC. Elsewhere only the message arrives.
# They go by name, since `TritonError` doesn't exist yet when this module is imported.
_STATUSES = {
    "invalid_request": "INVALID_ARG",
    "context_length_exceeded": "INVALID_ARG",
    "unauthenticated": "INVALID_ARG",
    "overloaded": "UNAVAILABLE",
    "unavailable": "UNAVAILABLE",
    "cancelled": "CANCELLED",
}


def read_inputs(request: Any, keys: Sequence[str]) -> tuple[dict[str, Any], str]:
    """Return the request's inputs and parameters in one dict, and the caller's API key.

    Parameters are included so that a misspelt JSON key, which Triton puts there, is refused.
    """
    parameters = json.loads(request.parameters() or "{}")
    key = check_key(keys, {wire.KEY_HEADER: str(parameters.pop(wire.KEY_HEADER, ""))})
    values = {name: v for name, v in parameters.items() if not name.startswith("triton_")}
    for tensor in request.inputs():
        name = tensor.name()
        values[name] = wire.from_array(name, wire.INPUTS[name], tensor.as_numpy())
    if key:
        values["tenant"] = tenant_of(key.encode())
    return values, key


def send(sender: Any, values: Mapping[str, Any], final: bool) -> None:
    tensors = [
        pb_utils.Tensor(name, wire.to_array(wire.OUTPUTS[name], value))
        for name, value in values.items()
    ]
    flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0
    sender.send(pb_utils.InferenceResponse(tensors), flags)


def send_error(sender: Any, error: Exception, id_: str = "-") -> str:
    """End a request, and return the error's code. Only the log gets an unexpected one's text."""
    if not isinstance(error, RemaskError):
        log.error("request=%s failed", id_, exc_info=error)
        error = InternalError(f"the request failed with {type(error).__name__}")
    status = getattr(pb_utils.TritonError, _STATUSES.get(error.code, "INTERNAL"))
    response = pb_utils.InferenceResponse(error=pb_utils.TritonError(error.to_wire(), status))
    try:
        sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    except pb_utils.TritonModelException:
        log.exception("request=%s: its error could not be sent", id_)
    return error.code


def triton_family(name: str, kind: str, meaning: str, _: Iterable[str], **options: Any) -> Family:
    """A metric on Triton's metrics port, which needs no label names in advance."""
    triton_kind = getattr(pb_utils.MetricFamily, kind)
    family = pb_utils.MetricFamily(name=name, description=meaning, kind=triton_kind)
    return lambda labels: family.Metric(labels=labels, **options)
