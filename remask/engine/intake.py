"""Turns a request into its canvas: tokenised, and checked against the model and the context."""

from collections.abc import Callable, Sequence

from remask.decoding.canvas import Canvas
from remask.text.codec import Codec
from remask_client import ContextLengthExceeded, InvalidRequest, Request
from remask_export import Bundle

# Under full attention every pass carries every mask, and can read logits at all of them.
LONGEST_FULL_CANVAS = 1024


def lay_canvas(request: Request, codec: Codec, bundle: Bundle, context: int) -> Canvas:
    is_full = bundle.decoding.attention == "full"
    if request.suffix is not None and not is_full:
        raise InvalidRequest(f"a suffix needs a full-attention model, and {bundle.family} is not")
    # A text that can't fit, however it is tokenised, is refused without that work.
    size = sum(len(message["content"]) + 1 for message in request.messages or ())
    if size + len(request.prompt or ()) + len(request.suffix or ()) > context * codec.longest_token:
        raise ContextLengthExceeded(
            f"the prompt is far longer than the context of {context} tokens (see --max-context)"
        )
    suffix = _ids(request.suffix, codec.encode_suffix)
    if request.messages:
        prompt = codec.encode_chat(request.messages)
    else:
        prompt = _ids(request.prompt, codec.encode) or codec.start_of_text()
    if not prompt and not suffix:
        raise InvalidRequest("the prompt is empty")
    if (length := len(prompt) + len(suffix)) >= context:
        raise ContextLengthExceeded(
            f"the prompt has {length} tokens, and the context of {context} "
            "must hold the answer too (see --max-context)"
        )
    vocab = bundle.architecture.vocab
    if (largest := max([*prompt, *suffix, *request.stop_ids])) >= vocab:
        raise InvalidRequest(f"token id {largest} is outside the vocabulary of {vocab}")
    max_tokens = min(
        request.max_tokens, context - length, LONGEST_FULL_CANVAS if is_full else context
    )
    return Canvas(request, prompt, max_tokens, bundle.stop_ids, codec, suffix)


def _ids(given: str | Sequence[int] | None, encode: Callable[[str], list[int]]) -> list[int]:
    return encode(given) if isinstance(given, str) else list(given or ())
