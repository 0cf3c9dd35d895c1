"""Fill in the middle: by masks in place, by the model's own tokens for that, or by a prompt."""

import re

from remask.tasks.prompt_builder import (
    PreparedPrompt,
    PromptBuilder,
    first_tokens,
    last_tokens,
    stop_stages,
)
from remask.text.output_parser import OutputParser
from remask.text.stages import Skip, Stage, start_of_partial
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

_FENCE = "```"
_LINES_WATCHED = 3  # of the suffix: a model that skips the first may still go on with the next
_SHORTEST_ECHO = 8  # characters: a shorter line can repeat by chance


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
        return OutputParser(tokenizer.decoder(request.stop), stages, prompt)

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
            ids = []
            for marker, text in zip(markers, texts, strict=True):
                ids += [tokenizer.added_ids[marker], *tokenizer.encode_literal(text)]
            return ids
    if tokenizer.can_chat and suffix.strip():
        question = {"role": "user", "content": _PROMPT.format(suffix=suffix.strip("\r\n"))}
        return tokenizer.encode_chat([question], f"```\n{prefix}", enable_thinking=False)
    return [*tokenizer.start_of_text(), *tokenizer.encode_literal(prefix or "\n")]


class Insertion(Stage):
    """Keeps an answer to what belongs at the cursor: no fence, and no echo of the suffix."""

    may_stop = True

    def __init__(self, prefix: str, suffix: str) -> None:
        self._line_so_far = prefix.rpartition("\n")[2]
        rest_of_line = suffix.partition("\n")[0]
        # In the middle of a line's code, the insertion is a part of that line.
        self._within = rest_of_line.strip() if self._line_so_far.strip() else ""
        self._gap = suffix[: len(suffix) - len(suffix.lstrip())]
        lines = [line.strip() for line in suffix.splitlines() if line.strip()][:_LINES_WATCHED]
        self._echoes = lines[:1] + [line for line in lines[1:] if len(line) >= _SHORTEST_ECHO]
        self._indent = len((self._line_so_far + self._gap).rpartition("\n")[2])
        self._text, self._released = "", 0
        self._has_crlf = "\r\n" in prefix + suffix

    def push(self, text: str) -> str:
        if self.stopped:
            return ""
        self._text += text
        return self._release(*self._sure(is_over=False))

    def flush(self, was_cut: bool) -> str:
        return self._release(self._sure(is_over=True)[0], True)

    def _release(self, sure: str, is_over: bool) -> str:
        new, self._released = sure[self._released :], max(self._released, len(sure))
        self.stopped, self.held = is_over, "" if is_over else self._text[self._released :]
        return re.sub("\r?\n", "\r\n", new) if self._has_crlf else new

    def _sure(self, is_over: bool) -> tuple[str, bool]:
        """The part of the insertion that is final, and whether the insertion has ended."""
        text, fence, _ = self._text.partition(_FENCE)
        is_over = is_over or bool(fence)
        if self._within:
            line, *more = re.split("\r?\n", text, maxsplit=1)
            return (self._without_rest(line), True) if more or is_over else ("", False)
        if not is_over:
            text = text[: start_of_partial(text, [_FENCE])]
        start = text.rfind("\n", 0, self._released) + 1
        for match in re.compile(r"([ \t]*)(.*?)[ \t\r]*(\n|\Z)").finditer(text, start):
            is_new_line = match.start() > 0 or not self._line_so_far.strip()
            if not (is_new_line and match[2]):
                continue
            indent = len(match[1]) + (0 if match.start() else len(self._line_so_far))
            before = text[: match.start(2)]
            if self._is_echo(match[2], indent, is_whole=bool(match[3])):
                is_sure = is_over or bool(match[3])
                return (self._up_to_suffix(before), True) if is_sure else (before.rstrip(), False)
        return (self._up_to_suffix(text), True) if is_over else (text.rstrip(), False)

    def _is_echo(self, line: str, indent: int, is_whole: bool) -> bool:
        if not re.search(r"\w", line) and indent > self._indent:
            return False  # a bracket that closes a block of the insertion's own
        return any(line == echo if is_whole else echo.startswith(line) for echo in self._echoes)

    def _up_to_suffix(self, text: str) -> str:
        """Drop the trailing whitespace that the suffix already has."""
        if not self._echoes:
            return text
        if "\n" in self._gap:
            return text.rstrip()
        if not self._line_so_far:  # the suffix has its line's indentation, and needs a line start
            return text[: text.rfind("\n") + 1] if text.rstrip(" \t")[-1:] in "\n" else text + "\n"
        return text.removesuffix(self._gap)

    def _without_rest(self, line: str) -> str:
        """Cut where the answer repeats the rest of the cursor's line, outside its own brackets."""
        rest = self._within
        for at in range(len(line)):
            tail = line[at:].rstrip()
            repeats = tail.startswith(rest) or (tail and rest.startswith(tail))
            if repeats and not _is_open(line[:at]) and not _splits_word(line, at):
                return line[:at].removesuffix(self._gap)
        return line


def _is_open(code: str) -> bool:
    return sum(map(code.count, "([{")) > sum(map(code.count, ")]}"))


def _splits_word(line: str, at: int) -> bool:
    """Whether a cut at `at` takes only one or two characters off a word: too few for an echo."""
    return bool(at and re.fullmatch(r"\w\w\w?", line[at - 1 :].rstrip()))
