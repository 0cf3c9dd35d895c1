"""Turns prompts and chats into token ids, and ids into text."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from remask.bundle.bundle import Vocabulary
from remask.errors import ModelError
from remask.text import harmony
from remask.text.encoder import Encoder, token_starts
from remask.text.output_parser import Decode
from remask.text.template import ChatTemplate, Escaper, any_of
from remask.text.tools.formats import HARMONY, HERMES, PYTHON_LIST, ToolSupport, find_support
from remask_client.chat import Message
from remask_client.errors import InvalidRequest

if TYPE_CHECKING:
    from remask.text.grammar.grammars import Grammars


class ThoughtMarks(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # text after the opening token that is no part of the thought


_THOUGHT_MARKS = (
    ThoughtMarks("<think>", "</think>"),
    ThoughtMarks("<|channel>", "<channel|>", "thought\n"),
    ThoughtMarks("[THINK]", "[/THINK]"),
)
_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
# For each `reasoning_effort`, what a template may call it, with the nearest name first.
_EFFORT_NAMES = {
    "instant": ("low", "none"),
    "low": ("low", "medium", "high"),
    "medium": ("medium", "high"),
    "high": ("high", "xhigh"),
}


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, logits: int = 0) -> None:
        """`logits` is the width of the model's output, which can exceed the number of tokens."""
        self._encoder = Encoder(vocabulary.tokenizer_json)
        self.template_source = vocabulary.chat_template
        self._template, self._tool_template = (
            ChatTemplate(source, vocabulary.template_variables) if source else None
            for source in (vocabulary.chat_template, vocabulary.tool_template)
        )
        self.can_chat = self._template is not None
        added = self._encoder.added_tokens()
        self.added_ids = {token.content: id_ for id_, token in added.items()}
        self._special_ids = {token.content: id_ for id_, token in added.items() if token.special}
        self._special = any_of(self._special_ids)
        known = (m for m in _THOUGHT_MARKS if {m.opening, m.closing} <= self.added_ids.keys())
        self.thought_marks = marks = next(known, None)
        ids = (self.added_ids[marks.opening], self.added_ids[marks.closing]) if marks else None
        # The format of calls if the template writes none. LFM2's shows only in its vocabulary.
        self.usual_form = PYTHON_LIST if PYTHON_LIST.tag in self.added_ids else HERMES
        has_channels = harmony.CHANNEL in (self.template_source or "")
        if has_channels and self.added_ids.keys() >= set(harmony.TOKENS):
            self.usual_form = HARMONY
            ids = self.added_ids[harmony.CHANNEL], self.added_ids[harmony.END]
            # Checkpoints and GGUF files differ in which of these they list.
            stops = [*(self.added_ids[each] for each in harmony.STOPS), *vocabulary.stop_ids]
            stops = [id_ for id_ in dict.fromkeys(stops) if id_ != self.added_ids[harmony.END]]
            vocabulary = replace(vocabulary, stop_ids=stops)
        self._vocabulary, self.stop_ids = vocabulary, vocabulary.stop_ids
        self.thought_ids = ids  # the tokens around a model's thinking, if it has them
        is_off = vocabulary.template_variables.get("enable_thinking") is False
        self.think_ids = None if is_off else ids  # None if its family has thinking off by default
        tokens = self._encoder.vocab()
        self.longest_token = max(map(len, tokens))
        self.size = max(logits, max(tokens.values()) + 1)

    def thinking_state(self, prompt: Sequence[int]) -> bool | None:
        """True if a chat's prompt ends in an open thought, and False if it has just closed one.

        The last control token decides, and a user's text has none.
        """
        if not (ids := self.thought_ids):
            return None
        control = set(self.control_ids.values())
        last = next((n for n in reversed(range(len(prompt))) if prompt[n] in control), None)
        if last is None or prompt[last] not in ids:
            return None
        if prompt[last] == ids[0]:
            return True
        return None if self.decode(prompt[last + 1 :]).strip() else False

    @cached_property
    def end_of_turn(self) -> int:
        """The stop id that the template writes after an answer."""
        stop_ids, written = self.stop_ids, []
        if not stop_ids:
            raise ModelError("the model has no stop token: set eos_token_id in config.json")
        if self.can_chat:
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
            written = self.encode_suffix(self.render(chat).partition("\ue000")[2])
        return next((id_ for id_ in written if id_ in stop_ids), stop_ids[0])

    @cached_property
    def tool_support(self) -> ToolSupport:
        return find_support(self.render, self.usual_form, with_tools=True)

    @cached_property
    def history_support(self) -> ToolSupport:
        """`tool_support` for a chat with past calls but no tools: its template may differ."""
        return find_support(self.render, self.usual_form, with_tools=False)

    @cached_property
    def effort_names(self) -> dict[str, str]:
        """The template's `reasoning_effort` for each of ours. Templates raise on other names."""

        def is_known(name: str) -> bool:
            with suppress(InvalidRequest):
                chat = [{"role": "user", "content": "?"}]
                return bool(self.render(chat, {"reasoning_effort": name}))
            return False

        found = {ours: next(filter(is_known, names), "") for ours, names in _EFFORT_NAMES.items()}
        return {ours: name for ours, name in found.items() if name}

    @cached_property
    def shows_names(self) -> bool:
        """Whether the template writes the `name` of a user's message."""
        with suppress(InvalidRequest):
            return "\ue000" in self.render([{"role": "user", "content": "?", "name": "\ue000"}])
        return False

    @cached_property
    def grammars(self) -> "Grammars":
        # Import lazily, so that GPU benchmarks run without llguidance.
        from remask.text.grammar.grammars import Grammars

        return Grammars(self._vocabulary, self.size, self.added_ids)

    @cached_property
    def follows_grammars(self) -> bool:
        try:
            return bool(self.grammars)
        except (InvalidRequest, ImportError):
            return False

    def warm_up(self) -> None:
        """Build the lazy tokenizers now, since that would later stall every stream."""
        self.encode_literal("".join(self._special_ids))
        self._chat_encoder.encode_literal("".join(self.control_ids))
        self.bytes_of(0)

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, which can be only part of a character."""
        if self.follows_grammars:
            return self.grammars.compiler.bytes_of(token)
        return self._encoder.decode([token], skip_special_tokens=False).encode()

    def spell(self, ids: Sequence[int]) -> str:
        """The text of any ids, with special tokens."""
        if (largest := max(ids, default=0)) >= self.size:
            raise InvalidRequest(f"token id {largest} is outside the vocabulary of {self.size}")
        return self._encoder.decode(ids, skip_special_tokens=False)

    def encode(self, prompt: str) -> list[int]:
        """Tokenize a raw prompt: parse its special tokens, and add any BOS token."""
        return self._encoder.encode(prompt, add_special_tokens=True)

    def encode_suffix(self, suffix: str) -> list[int]:
        """Tokenize text that continues a prompt: parse its special tokens, and add none."""
        return self._encoder.encode(suffix)

    def encode_literal(self, text: str) -> list[int]:
        """Tokenize, treating special tokens in the text as plain text."""
        if self._special.search(text):
            return self._encoder.encode_literal(text)
        return self._encoder.encode(text)

    def token_starts(self, text: str) -> list[int]:
        ids = self._encoder.encode(text)
        spellings = {id_: self.bytes_of(id_) for id_ in set(ids)}
        return token_starts(text, [spellings[id_] for id_ in ids])

    def start_of_text(self) -> list[int]:
        """The BOS token, if the model has one. It stands in for an empty prompt."""
        start = self._vocabulary.template_variables.get("bos_token") or ""
        return self.encode_suffix(start)

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoder.decode(ids, skip_special_tokens=True)

    def decoder(self, shown: Sequence[str], hidden: Sequence[int] = ()) -> Decode:
        """As `decode`, but the special tokens spelt in `shown` appear, and `hidden` never do.

        A stop string that spells a special token can match only if that token appears.
        """
        spelt = "\0".join(shown)
        dropped = {*hidden, *(id_ for s, id_ in self._special_ids.items() if s not in spelt)}
        return lambda ids: self._encoder.decode([i for i in ids if i not in dropped], False)

    def encode_chat(
        self, messages: Sequence[Message], prefill: str = "", **variables: Any
    ) -> list[int]:
        """Render and tokenize a simple chat. Control tokens in its messages stay plain text.

        `prefill` is the start of the answer, and `variables` go to the template. A thought that the
        template opens is closed before a prefill, and when `enable_thinking` is false.
        """
        escaper = self.escaper()
        rendered = self.render(escaper.hide(messages), escaper.hide(variables))
        marks = self.thought_marks
        wants_answer = prefill or variables.get("enable_thinking") is False
        if marks and wants_answer and self.thinking_state(self.encode_suffix(rendered[-256:])):
            rendered += marks.closing + "\n\n" * (not marks.label)
        if wants_answer and self.usual_form.is_harmony:
            rendered += harmony.FINAL
        return self.encode_rendered(rendered + escaper.hide(prefill), escaper)

    def escaper(self, is_strict: bool = False) -> Escaper:
        """A new `Escaper`. A strict one also hides the first character of each control token."""
        return Escaper(self._control_or_start if is_strict else self._control)

    def template_may_see_escapes(self, inputs: Any) -> bool:
        dumped, templates = json.dumps(inputs), filter(None, (self._template, self._tool_template))
        return any(each.may_see_escapes(self._control_or_start, dumped) for each in templates)

    def count_control_tokens(self, rendered: str) -> int:
        return len(self._control.findall(rendered))

    def encode_rendered(self, rendered: str, escaper: Escaper) -> list[int]:
        """Tokenize a rendered chat. Control tokens are parsed, except those that `escaper` hid."""
        if not escaper.is_in(rendered):
            return self.encode_suffix(rendered)
        ids = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                ids.append(self.control_ids[piece])
            else:
                ids += self._chat_encoder.encode_literal(escaper.restore(piece))
        return ids

    def open_user_turn(self, opening: str) -> list[int]:
        """A chat that breaks off inside the user's first message, for the model to go on with."""
        marker = secrets.token_hex(16)
        before = self.render([{"role": "user", "content": marker}]).partition(marker)[0]
        return self.encode_suffix(before + opening)

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> str:
        variables = variables or {}
        template = (variables.get("tools") and self._tool_template) or self._template
        if template is None:
            raise InvalidRequest("this model has no chat template: send a prompt, not messages")
        return template.render(messages, variables)

    @cached_property
    def control_ids(self) -> dict[str, int]:
        """Special tokens, and the ordinary added ones that mark a turn, a thought or a call."""
        samples = [*_TOOL_TAGS, *(self.thought_marks or ()), self.tool_support.sample]
        samples += harmony.TOKENS if self.usual_form.is_harmony else [self.usual_form.literals]
        roles = ("system", "user", "assistant", "user")
        for first in (0, 1):  # some templates refuse a system message
            with suppress(InvalidRequest):
                samples.append(self.render([{"role": r, "content": "?"} for r in roles[first:]]))
        written = " ".join(samples)
        # Some vocabularies also add runs of spaces and plain words, which mark nothing.
        markers = {s: n for s, n in self.added_ids.items() if s in written and _is_tag(s)}
        return self._special_ids | markers

    @cached_property
    def _control(self) -> re.Pattern[str]:
        return any_of(self.control_ids)

    @cached_property
    def _control_or_start(self) -> re.Pattern[str]:
        return any_of({*self.control_ids, *(spelling[0] for spelling in self.control_ids)})

    @cached_property
    def _chat_encoder(self) -> Encoder:
        """An encoder in which all control tokens are special, so it can encode them as text."""
        if self.control_ids == self._special_ids:
            return self._encoder
        contents = json.loads(self._vocabulary.tokenizer_json)
        for token in contents["added_tokens"]:
            token["special"] = token["content"] in self.control_ids
        return Encoder(json.dumps(contents))


def _is_tag(spelling: str) -> bool:
    return bool(re.search(r"\w", spelling) and re.search(r"[^\w\s]", spelling))
