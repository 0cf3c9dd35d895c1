"""Fill in the middle: by masks in place, by the model's own tokens for that, or by a prompt."""

import re

from remask.tasks.prompt_builder import (
    PreparedPrompt,
    PromptBuilder,
    first_tokens,
    last_tokens,
    stop_stages,
)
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


def prepare_fim(request: Request, builder: PromptBuilder) -> PreparedPrompt:
    whole_prefix, whole_suffix = request.prompt, request.suffix or ""
    if not isinstance(whole_prefix, str) or not isinstance(whole_suffix, str):
        raise InvalidRequest("filling in between token ids needs a full-attention model")
    if request.is_structured:
        raise InvalidRequest("a suffix with a schema needs a full-attention model")
    whole_prefix = _EMPTY_FILE.sub("", whole_prefix)
    whole_suffix = "" if whole_suffix == _NO_SUFFIX else whole_suffix

    tokenizer = builder.tokenizer
    room = max(builder.context - min(request.max_tokens, builder.context // 8) - _OVERHEAD, 8)
    suffix = first_tokens(tokenizer, whole_suffix, room // 4)
    prefix = last_tokens(tokenizer, whole_prefix, room - len(tokenizer.token_starts(suffix)))
    if builder.has_full_attention:
        prompt, lead = [*tokenizer.start_of_text(), *tokenizer.encode_literal(prefix)], ""
        after_masks, constraint = tokenizer.encode_literal(suffix or "\n"), None
    else:
        prompt, lead, constraint = builder.heal(_prompt(builder, prefix, suffix), len(prefix) + 1)
        after_masks = []

    def make_parser() -> OutputParser:
        stages = [Skip(len(lead)), *stop_stages(request), Insertion(whole_prefix, suffix)]
        return OutputParser(tokenizer.decoder_for_stops(request.stop), stages, prompt)

    prepared = builder.fit(request, prompt, make_parser, after_masks)
    prepared.constraint, prepared.healed = constraint, len(lead)
    if builder.has_full_attention:
        prepared.max_tokens = min(prepared.max_tokens, _MOST_MASKS)
    ends = tokenizer.added_ids.keys() & set(_ENDS).union(*_MARKERS)
    prepared.stop_ids = {*prepared.stop_ids, *(tokenizer.added_ids[end] for end in ends)}
    prepared.truncated = (prefix, suffix) != (whole_prefix, whole_suffix)
    if prefix != whole_prefix:
        prepared.warn(f"the prompt's start was left out, to fit {builder.context} tokens")
    if suffix != whole_suffix:
        prepared.warn(f"the suffix's end was left out, to fit {builder.context} tokens")
    return prepared


def _prompt(builder: PromptBuilder, prefix: str, suffix: str) -> list[int]:
    tokenizer = builder.tokenizer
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
