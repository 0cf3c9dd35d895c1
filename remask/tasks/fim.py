"""Fill in the middle: by masks in place, by the model's own tokens for that, or by a prompt."""

import re

from remask.decoding.canvas import Brief
from remask.tasks.briefing import Model, stops_of
from remask.tasks.trimming import first_tokens, last_tokens
from remask.text.insertion import Insertion
from remask.text.stages import Skip
from remask.text.transcript import Transcript
from remask_client import InvalidRequest, Request

# Each vocabulary's tokens, in the order that they are written: before the prefix, the suffix and
# the middle, or with the suffix first.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<[fim-suffix]>", "<[fim-prefix]>", "<[fim-middle]>"),
)
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<file_sep>", "<|repo_name|>")
# The suffix comes first, so that it stays cached from one keystroke to the next.
_PROMPT = "Write the file that ends with this code:\n```\n{suffix}\n```"
_OVERHEAD = 64  # tokens, for markers or the chat around the code
_MOST_MASKS = 32  # the model must fill all that stand between the prefix and the suffix

# What Continue sends for an empty file and a blank suffix.
_EMPTY_FILE = re.compile(r"\A<\|file_sep\|>.*\n<\|fim_prefix\|>")
_NO_SUFFIX = "<|endoftext|>"


def brief_fim(request: Request, model: Model) -> Brief:
    whole_prefix, whole_suffix = request.prompt, request.suffix or ""
    if not isinstance(whole_prefix, str) or not isinstance(whole_suffix, str):
        raise InvalidRequest("filling in between token ids needs a full-attention model")
    if request.is_structured:
        raise InvalidRequest("a suffix with a schema needs a full-attention model")
    whole_prefix = _EMPTY_FILE.sub("", whole_prefix)
    whole_suffix = "" if whole_suffix == _NO_SUFFIX else whole_suffix

    codec = model.codec
    room = max(model.context - min(request.max_tokens, model.context // 8) - _OVERHEAD, 8)
    suffix = first_tokens(codec, whole_suffix, room // 4)
    prefix = last_tokens(codec, whole_prefix, room - len(codec.token_starts(suffix)))
    insertion = [*stops_of(request), Insertion(whole_prefix, suffix)]
    if model.sees_ahead:
        prompt = [*codec.start_of_text(), *codec.encode_literal(prefix)]
        transcript = Transcript(codec.decode, insertion, prompt)
        brief = model.brief(request, prompt, transcript, codec.encode_literal(suffix or "\n"))
        brief.max_tokens = min(brief.max_tokens, _MOST_MASKS)
    else:
        prompt, lead, guide = model.heal(_prompt(model, prefix, suffix), len(prefix) + 1)
        transcript = Transcript(codec.decode, [Skip(len(lead)), *insertion], prompt)
        brief = model.brief(request, prompt, transcript)
        brief.guide = guide
    marks = (*_ENDS, *(marker for markers in _MARKERS for marker in markers))
    brief.stop_ids = {*brief.stop_ids, *(codec.added_ids[m] for m in marks if m in codec.added_ids)}
    if prefix != whole_prefix:
        brief.warning = f"the prompt's start was left out, to fit {model.context} tokens"
    return brief


def _prompt(model: Model, prefix: str, suffix: str) -> list[int]:
    codec = model.codec
    for markers in _MARKERS:
        if set(markers) <= codec.added_ids.keys():
            texts = (suffix, prefix, "") if "suffix" in markers[0] else (prefix, suffix, "")
            parts = (
                [codec.added_ids[m], *codec.encode_literal(t)]
                for m, t in zip(markers, texts, strict=True)
            )
            return [token for part in parts for token in part]
    if codec.can_chat and suffix.strip():
        question = {"role": "user", "content": _PROMPT.format(suffix=suffix.strip("\r\n"))}
        return codec.encode_chat([question], f"```\n{prefix}", enable_thinking=False)
    return [*codec.start_of_text(), *codec.encode_literal(prefix or "\n")]
