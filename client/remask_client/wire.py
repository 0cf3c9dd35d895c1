"""Requests and updates as Triton tensors. Both the clients and the server go through here.

A value is a plain scalar for a tensor of shape [1], and a list for one of shape [-1].
"""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from remask_client.errors import InvalidRequest
from remask_client.reply import Span, Update
from remask_client.request import Request

STREAMING_MODEL = "generator"
UNARY_MODEL = "generator_unary"

_DTYPES = {
    "BYTES": np.object_,
    "BOOL": np.bool_,
    "INT32": np.int32,
    "UINT64": np.uint64,
    "FP32": np.float32,
}


class Tensor(NamedTuple):
    datatype: str
    is_list: bool = False


INPUTS = {
    "text_input": Tensor("BYTES"),
    "raw": Tensor("BOOL"),
    "messages": Tensor("BYTES"),
    "input_ids": Tensor("INT32", is_list=True),
    "suffix": Tensor("BYTES"),
    "suffix_ids": Tensor("INT32", is_list=True),
    "stream": Tensor("BOOL"),
    "max_tokens": Tensor("INT32"),
    "temperature": Tensor("FP32"),
    "top_k": Tensor("INT32"),
    "top_p": Tensor("FP32"),
    "presence_penalty": Tensor("FP32"),
    "frequency_penalty": Tensor("FP32"),
    "repetition_penalty": Tensor("FP32"),
    "seed": Tensor("UINT64"),
    "stop": Tensor("BYTES", is_list=True),
    "stop_ids": Tensor("INT32", is_list=True),
    "logprobs": Tensor("BOOL"),
    "top_logprobs": Tensor("INT32"),
    "strategy": Tensor("BYTES"),
    "block_size": Tensor("INT32"),
    "sub_block_size": Tensor("INT32"),
    "steps_per_block": Tensor("INT32"),
    "steps": Tensor("INT32"),
    "threshold": Tensor("FP32"),
    "remask_threshold": Tensor("FP32"),
    "width": Tensor("INT32"),
    "copy_guesses": Tensor("BOOL"),
    "diffusing": Tensor("BOOL"),
    "timeout": Tensor("FP32"),
}
OUTPUTS = {
    "text_output": Tensor("BYTES"),
    "finish_reason": Tensor("BYTES"),
    "token_ids": Tensor("INT32", is_list=True),
    "token_logprobs": Tensor("FP32", is_list=True),
    "token_top_logprobs": Tensor("BYTES"),
    "canvas": Tensor("BYTES"),
    "prompt_tokens": Tensor("INT32"),
    "cached_tokens": Tensor("INT32"),
    "completion_tokens": Tensor("INT32"),
    "passes": Tensor("INT32"),
}
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "passes")


def to_array(tensor: Tensor, value: Any) -> np.ndarray:
    items = value if tensor.is_list else [value]
    if tensor.datatype == "BYTES":
        items = [item.encode() for item in items]
    return np.array(items, _DTYPES[tensor.datatype])


def from_array(name: str, tensor: Tensor, array: np.ndarray) -> Any:
    items = array.ravel().tolist()
    if tensor.datatype == "FP32":
        # By its shortest spelling, so that 0.7 arrives as the 0.7 that was sent.
        items = [float(str(item)) for item in array.ravel()]
    elif tensor.datatype == "BYTES":
        try:
            items = [item.decode() for item in items]
        except UnicodeDecodeError as error:
            raise InvalidRequest(f"{name} is not valid UTF-8 at byte {error.start}") from None
    return items if tensor.is_list else items[0]


def encode_request(request: Request, stream: bool) -> dict[str, Any]:
    values = {
        field.name: value
        for field in fields(request)
        if (value := getattr(request, field.name)) != field.default
    }
    prompt = values.pop("prompt", None)
    if prompt is None:
        values["messages"] = json.dumps(request.messages, ensure_ascii=False)
    elif isinstance(prompt, str):
        values |= {"text_input": prompt, "raw": True}
    else:
        values["input_ids"] = prompt
    if not isinstance(values.get("suffix", ""), str):
        values["suffix_ids"] = values.pop("suffix")
    return values | {"stream": stream}


def decode_request(values: Mapping[str, Any], can_chat: bool) -> tuple[Request, bool]:
    """The request, and whether to stream it. `text_input` is a user's turn unless `raw`."""
    options = dict(values)
    stream, raw = options.pop("stream", False), options.pop("raw", False)
    if not isinstance(stream, bool) or not isinstance(raw, bool):
        raise InvalidRequest("stream and raw must be true or false")
    if len(options.keys() & {"text_input", "messages", "input_ids", "prompt"}) != 1:
        raise InvalidRequest("give exactly one of text_input, messages and input_ids")
    if "suffix_ids" in options:
        if "suffix" in options:
            raise InvalidRequest("give suffix or suffix_ids, not both")
        options["suffix"] = options.pop("suffix_ids")
    if "messages" in options:
        try:
            options["messages"] = json.loads(options["messages"])
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequest(f"messages is not valid JSON: {error}") from None
    elif "text_input" in options and can_chat and not raw and "suffix" not in options:
        options["messages"] = [{"role": "user", "content": options.pop("text_input")}]
    elif "prompt" not in options:
        options["prompt"] = options.pop("text_input" if "text_input" in options else "input_ids")
    return Request.of(**options), stream


def encode_update(update: Update) -> dict[str, Any]:
    """Every output is always there, so a client may ask for any: what has no value is empty."""
    return {
        "text_output": update.text,
        "finish_reason": update.finish_reason or "",
        "token_ids": update.token_ids,
        "token_logprobs": update.logprobs,
        "token_top_logprobs": json.dumps(update.top_logprobs) if update.top_logprobs else "",
        "canvas": "" if update.canvas is None else json.dumps(update.canvas, ensure_ascii=False),
        **{name: getattr(update, name) for name in _COUNTS},
    }


def decode_update(values: Mapping[str, Any]) -> Update:
    tops, canvas = values["token_top_logprobs"], values["canvas"]
    return Update(
        text=values["text_output"],
        finish_reason=values["finish_reason"] or None,
        token_ids=_as_list(values.get("token_ids", [])),
        logprobs=_as_list(values.get("token_logprobs", [])),
        top_logprobs=[[(id_, p) for id_, p in top] for top in json.loads(tops or "[]")],
        canvas=[Span(*span) for span in json.loads(canvas)] if canvas else None,
        **{name: values[name] for name in _COUNTS},
    )


def _as_list(value: Any) -> list[Any]:
    """Triton's JSON gives a tensor of one element as a bare value."""
    return value if isinstance(value, list) else [value]
