"""Fill in the middle: by masks in place, by the model's own tokens for that, or by a prompt."""

import re

from remask.tasks.model import Model, PreparedPrompt, stops_of
from remask.tasks.trimming import first_tokens, last_tokens
from remask.text.insertion import Insertion
from remask.text.output_parser import OutputParser
from remask.text.stages import Skip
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


def prepare_fim(request: Request, model: Model) -> PreparedPrompt:
    whole_prefix, whole_suffix = request.prompt, request.suffix or ""
    if not isinstance(whole_prefix, str) or not isinstance(whole_suffix, str):
        raise InvalidRequest("filling in between token ids needs a full-attention model")
    if request.is_structured:
        raise InvalidRequest("a suffix with a schema needs a full-attention model")
    whole_prefix = _EMPTY_FILE.sub("", whole_prefix)
    whole_suffix = "" if whole_suffix == _NO_SUFFIX else whole_suffix

    tokenizer = model.tokenizer
    room = max(model.context - min(request.max_tokens, model.context // 8) - _OVERHEAD, 8)
    suffix = first_tokens(tokenizer, whole_suffix, room // 4)
    prefix = last_tokens(tokenizer, whole_prefix, room - len(tokenizer.token_starts(suffix)))
    insertion = [*stops_of(request), Insertion(whole_prefix, suffix)]
    decode = tokenizer.decoder_for_stops(request.stop)
    if model.has_full_attention:
        prompt = [*tokenizer.start_of_text(), *tokenizer.encode_literal(prefix)]
        parser = OutputParser(decode, insertion, prompt)
        prepared = model.fit(request, prompt, parser, tokenizer.encode_literal(suffix or "\n"))
        prepared.max_tokens = min(prepared.max_tokens, _MOST_MASKS)
    else:
        prompt, lead, constraint = model.heal(_prompt(model, prefix, suffix), len(prefix) + 1)
        parser = OutputParser(decode, [Skip(len(lead)), *insertion], prompt)
        prepared = model.fit(request, prompt, parser)
        prepared.constraint, prepared.healed = constraint, len(lead)
    marks = (*_ENDS, *(marker for markers in _MARKERS for marker in markers))
    prepared.stop_ids = {
        *prepared.stop_ids,
        *(tokenizer.added_ids[m] for m in marks if m in tokenizer.added_ids),
    }
    cuts = {
        "the prompt's start": prefix != whole_prefix,
        "the suffix's end": suffix != whole_suffix,
    }
    notes = [f"{part} was left out, to fit {model.context} tokens" for part in cuts if cuts[part]]
    prepared.warning = "; ".join(filter(None, (prepared.warning, *notes))) or None
    return prepared


def _prompt(model: Model, prefix: str, suffix: str) -> list[int]:
    tokenizer = model.tokenizer
    for markers in _MARKERS:
        if set(markers) <= tokenizer.added_ids.keys():
            texts = (suffix, prefix, "") if "suffix" in markers[0] else (prefix, suffix, "")
            parts = (
                [tokenizer.added_ids[m], *tokenizer.encode_literal(t)]
                for m, t in zip(markers, texts, strict=True)
            )
            return [token for part in parts for token in part]
    if tokenizer.can_chat and suffix.strip():
        question = {"role": "user", "content": _PROMPT.format(suffix=suffix.strip("\r\n"))}
        return tokenizer.encode_chat([question], f"```\n{prefix}", enable_thinking=False)
    return [*tokenizer.start_of_text(), *tokenizer.encode_literal(prefix or "\n")]
