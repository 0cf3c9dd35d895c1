"""Requests and updates as Triton tensors. Both the clients and the server go through here.

A value is a plain scalar for a tensor of shape [1], and a list for one of shape [-1].
"""

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from remask_client.chat import TOOL_MODES
from remask_client.errors import InvalidRequest, Unavailable
from remask_client.reply import Span, ToolCall, Update
from remask_client.request import OPTIONS, Request
from remask_client.values import REQUEST_ID, read_ids, read_text, read_word

STREAMING_MODEL = "generator"
UNARY_MODEL = "generator_unary"
KEY_HEADER = "authorization"  # it reaches the models as a request parameter of this name

_IS_TEXT = re.compile(rb"[\s -~]*").fullmatch
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "passes")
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


# A prompt travels as `text_input` or `input_ids`. Every other option has a tensor of its own name.
INPUTS = {
    "text_input": Tensor("BYTES"),
    "raw": Tensor("BOOL"),
    "image": Tensor("BYTES", is_list=True),  # each is a file's bytes, their base64, or a URL
    "input_ids": Tensor("INT32", is_list=True),
    "suffix_ids": Tensor("INT32", is_list=True),
    "stream": Tensor("BOOL"),
    "probe": Tensor("BOOL"),
    "query": Tensor("BYTES"),
} | {
    name: Tensor(option.kind.datatype, option.kind.is_list)
    for name, option in OPTIONS.items()
    if name != "prompt"
}
OUTPUTS = {
    "text_output": Tensor("BYTES"),
    "finish_reason": Tensor("BYTES"),
    "token_ids": Tensor("INT32", is_list=True),
    "token_logprobs": Tensor("FP32", is_list=True),
    "token_top_logprobs": Tensor("BYTES"),
    "canvas": Tensor("BYTES"),
    **dict.fromkeys(_COUNTS, Tensor("INT32")),
    "details": Tensor("BYTES"),
}
PROBE = {"probe": True}  # the answer's text describes the model, in JSON
# With a `query`, a call has one response and takes no place in the queue.
QUERIES = (
    "tokenize",  # `token_ids` has the prompt of the request that the other inputs make
    "tokenize_bare",  # `token_ids` has `text_input`, with no template and no added special token
    "detokenize",  # `text_output` spells `input_ids`
    "token_strings",  # `token_bytes` spells each of `input_ids`
    "chat_template",  # `text_output` has the template's source, if there is one
    "metrics",  # `text_output` has the page of Triton's metrics port
)

_AS_JSON = [name for name, option in OPTIONS.items() if option.kind.is_json]
_HAVE_TENSORS = {*OUTPUTS, "text", "logprobs", "top_logprobs"}  # these three, under other names
# An update's other fields share the tensor `details`, since each tensor slows every response.
_DETAILS = [field.name for field in fields(Update) if field.name not in _HAVE_TENSORS]
_ALWAYS_SENT = {"text_output", "finish_reason", "token_top_logprobs", "canvas", *_COUNTS}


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
    elif name == "image":
        items = [(each if _IS_TEXT(each) else base64.b64encode(each)).decode() for each in items]
    elif tensor.datatype == "BYTES":
        try:
            items = [item.decode() for item in items]
        except UnicodeDecodeError as error:
            raise InvalidRequest(f"{name} is not valid UTF-8 at byte {error.start}") from None
    return items if tensor.is_list else items[0]


def encode_request(request: Request, stream: bool) -> dict[str, Any]:
    values = {
        name: value
        for name, option in OPTIONS.items()
        if (value := getattr(request, name)) != option.default
    }
    for name in values.keys() & _AS_JSON:
        if not isinstance(values[name], str):
            values[name] = json.dumps(values[name], ensure_ascii=False)
    prompt = values.pop("prompt", None)
    if isinstance(prompt, str):
        values |= {"text_input": prompt, "raw": True}
    elif prompt is not None:
        values["input_ids"] = prompt
    if not isinstance(values.get("suffix", ""), str):
        values["suffix_ids"] = values.pop("suffix")
    return values | {"stream": stream}


def key_header(api_key: str) -> dict[str, str]:
    """The API key as an HTTP header, or as gRPC metadata."""
    return {KEY_HEADER: f"Bearer {api_key}"} if api_key else {}


def tokenize_query(request: Request) -> dict[str, Any]:
    return encode_request(request, stream=False) | {"query": "tokenize"}


def detokenize_query(ids: Any, query: str = "detokenize") -> dict[str, Any]:
    checked = list(read_ids("tokens", ids))
    return {"query": query} | ({"input_ids": checked} if checked else {})


def read_query(values: Mapping[str, Any]) -> str:
    return read_word("query", values.get("query"), QUERIES)


def decode_request(values: Mapping[str, Any], can_chat: bool) -> tuple[Request, bool]:
    """The request, and whether to stream it. `text_input` is a user's turn unless `raw`."""
    options = _with_our_names(values)
    stream, raw = options.pop("stream", False), options.pop("raw", False)
    options.pop("probe", None)
    options.pop("query", None)
    if not isinstance(stream, bool) or not isinstance(raw, bool):
        raise InvalidRequest("stream and raw must be true or false")
    if len(options.keys() & {"text_input", "messages", "input_ids", "prompt"}) != 1:
        raise InvalidRequest("give exactly one of text_input, messages and input_ids")
    if "suffix_ids" in options:
        if "suffix" in options:
            raise InvalidRequest("give suffix or suffix_ids, not both")
        options["suffix"] = options.pop("suffix_ids")
    for name in options.keys() & _AS_JSON:
        if options[name] not in TOOL_MODES:
            options[name] = _parse(name, options[name])
    raw = raw or "suffix" in options or options.get("task") == "fim"
    if images := options.pop("image", None):
        if raw or "text_input" not in options:
            raise InvalidRequest("image goes with text_input as a user's turn", "image")
        parts = [*map(_as_part, images if isinstance(images, list) else [images])]
        parts.append({"type": "text", "text": options.pop("text_input")})
        options["messages"] = [{"role": "user", "content": parts}]
    elif "text_input" in options and can_chat and not raw:
        options["messages"] = [{"role": "user", "content": options.pop("text_input")}]
    elif not options.keys() & {"prompt", "messages"}:
        options["prompt"] = options.pop("text_input" if "text_input" in options else "input_ids")
    return Request.of(**options), stream


def _as_part(image: Any) -> dict[str, Any]:
    """Base64 has no colon, and a URL does."""
    url = image if ":" in read_text("image", image) else f"data:;base64,{image}"
    return {"type": "image_url", "image_url": url}


def _with_our_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the inputs of Triton's TensorRT-LLM and vLLM backends to Remask's options."""
    options = dict(values)
    if "sampling_parameters" in options:
        sampling = _parse("sampling_parameters", options.pop("sampling_parameters"))
        if not isinstance(sampling, dict) or sampling.keys() & _AS_JSON:
            raise InvalidRequest("sampling_parameters must be a JSON object of sampling options")
        options = sampling | options
    if REQUEST_ID.fullmatch(id_ := str(options.pop("id", ""))):
        options.setdefault("request_id", id_)
    if (words := options.pop("stop_words", None)) and options.setdefault("stop", words) != words:
        raise InvalidRequest("give stop or stop_words, not both")
    if options.pop("bad_words", None):
        raise InvalidRequest("bad_words is not supported: use logit_bias")
    if not options.pop("exclude_input_in_output", True):
        raise InvalidRequest("exclude_input_in_output must be true: the prompt is never repeated")
    return options


def encode_update(update: Update) -> dict[str, Any]:
    """Fill every output tensor, if only with an empty value, since a client may ask for any."""
    details = {name: value for name in _DETAILS if (value := getattr(update, name))}
    if not update.finish_reason:
        details.pop("queue_seconds", None)
    return {
        "text_output": update.text,
        "finish_reason": update.finish_reason or "",
        "token_ids": update.token_ids,
        "token_logprobs": update.logprobs,
        "token_top_logprobs": json.dumps(update.top_logprobs) if update.top_logprobs else "",
        "canvas": "" if update.canvas is None else json.dumps(update.canvas, ensure_ascii=False),
        **{name: getattr(update, name) for name in _COUNTS},
        "details": json.dumps(details, ensure_ascii=False, default=list) if details else "",
    }


def decode_update(values: Mapping[str, Any]) -> Update:
    if missing := _ALWAYS_SENT - values.keys():
        raise Unavailable(f"the model that answered is not Remask's: it sent no {min(missing)}")
    tops, canvas = values["token_top_logprobs"], values["canvas"]
    details = json.loads(values.get("details") or "{}")
    details["tool_calls"] = [ToolCall(*call) for call in details.get("tool_calls", ())]
    details["token_bytes"] = {int(i): bytes(b) for i, b in details.get("token_bytes", {}).items()}
    details["prompt_top_logprobs"] = _as_pairs(details.get("prompt_top_logprobs", ()))
    return Update(
        text=values["text_output"],
        finish_reason=values["finish_reason"] or None,
        token_ids=_as_list(values.get("token_ids", [])),
        logprobs=_as_list(values.get("token_logprobs", [])),
        top_logprobs=_as_pairs(json.loads(tops or "[]")),
        canvas=[Span(*span) for span in json.loads(canvas)] if canvas else None,
        **{name: values[name] for name in _COUNTS},
        **{name: details[name] for name in details.keys() & _DETAILS},
    )


def _parse(name: str, text: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}", name) from None


def _as_pairs(tops: Any) -> list[list[tuple[int, float]]]:
    return [[(id_, logprob) for id_, logprob in top] for top in tops]


def _as_list(value: Any) -> list[Any]:
    """Triton's JSON gives a tensor of one element as a bare value."""
    return value if isinstance(value, list) else [value]
