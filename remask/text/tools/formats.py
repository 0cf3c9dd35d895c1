"""How a model writes tool calls, learnt by rendering sample calls through its chat template."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from remask_client import InvalidRequest
from remask_client.chat import Message

Render = Callable[[list[Message], dict[str, Any]], str]  # takes a chat and the template's variables

ID_LENGTH = 9  # Mistral's templates take no other
CALL_ID = "\0" * ID_LENGTH  # stands in a form where the model writes a call's id
ID_PATTERN = f"[a-zA-Z0-9]{{{ID_LENGTH}}}"
XML_KEY, XML_VALUE, XML_END = "<parameter=", ">\n", "\n</parameter>\n"
XML_SHORT_END = XML_END.lstrip()  # a model may close a value on the value's own line

_TAG = r"<[^<>\s]+>|\[[A-Z_]+\]"
_NAMES, _IDS = ("FirstName", "OtherName"), ("FirstId01", "OtherId02")
_ARGUMENTS = {"key": "word"}
_QUESTION = {"role": "user", "content": "?"}
_MARK = "SampleText"


class CallForm(NamedTuple):
    """A tool call format: tag, opening, name, middle, arguments, [between, name, ...] closing."""

    tag: str  # empty if a call is bare JSON, and the whole answer
    opening: str
    middle: str
    between: str | None  # None if a turn has only one call
    closing: str
    syntax: Literal["json", "xml", "gemma", "python"] = "json"  # of the arguments
    quote: str = ""  # what is around a string, in Gemma's syntax and in Python's
    lead: str = ""  # what comes before the tag: whitespace, or in Harmony the end of a prefill
    end: str = ""  # a token that ends a turn with calls, in place of the usual one

    @property
    def is_harmony(self) -> bool:
        return self.middle == HARMONY.middle

    @property
    def literals(self) -> str:
        """All the fixed text, in which special tokens must be decoded."""
        return self.write([("", {"": ""})] * 2)

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Write calls in this format. Each is a name, and arguments as an object or JSON text."""
        between = self.between or f"{self.closing}\n{self.tag}{self.opening}"
        joined = between.join(name + self.middle + self.spell(given) for name, given in calls)
        first, *rest = (self.tag + self.opening + joined + self.closing).split(CALL_ID)
        return first + "".join(f"call{n:05}{text}" for n, text in enumerate(rest))

    def spell(self, arguments: Any) -> str:
        if self.syntax == "json":
            return arguments if isinstance(arguments, str) else _dump(arguments)
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            raise InvalidRequest("a tool call's arguments must be a JSON object")
        if self.syntax == "gemma":
            return self._in_gemma(arguments)
        if self.syntax == "python":
            pairs = (f"{key}={in_python(value, self.quote)}" for key, value in arguments.items())
            return f"({', '.join(pairs)})"
        texts = {k: _dump(v) if isinstance(v, dict | list) else v for k, v in arguments.items()}
        return "".join(f"{XML_KEY}{key}{XML_VALUE}{text}{XML_END}" for key, text in texts.items())

    def _in_gemma(self, value: Any) -> str:
        if isinstance(value, dict):
            keys = sorted(value, key=str.lower)
            return "{" + ",".join(f"{key}:{self._in_gemma(value[key])}" for key in keys) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._in_gemma, value)) + "]"
        return self.quote + value + self.quote if isinstance(value, str) else _dump(value)


HERMES = CallForm(
    "<tool_call>",
    '\n{"name": "',
    '", "arguments": ',
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
)
PYTHON_LIST = CallForm("<|tool_call_start|>", "[", "", ", ", "]<|tool_call_end|>", "python", '"')
# The header of a call's message. `harmony.py` reads its other spellings.
HARMONY = CallForm(
    "<|channel|>", "commentary to=functions.", " <|constrain|>json<|message|>", None, ""
)


class ToolSupport(NamedTuple):
    """What a template does with tools, calls and results."""

    form: CallForm | None  # None if it writes no calls, or none that a grammar can follow
    shows_tools: bool  # and the model's format is known, or the template asks for Hermes calls
    shows_results: bool
    needs_short_ids: bool
    # Where a turn's text must go, to come before its calls: a turn of its own, or the thought.
    text_beside_calls: Literal["in place", "apart", "thought"]
    sample: str  # a rendered chat with a call and its result


def find_support(render: Render, usual: CallForm, with_tools: bool) -> ToolSupport:
    """`usual` is the format that the model's vocabulary suggests."""
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "."}}}
    functions = [{"name": name, "description": ".", "parameters": schema} for name in _NAMES]
    tools = [{"type": "function", "function": each} for each in functions] if with_tools else None

    def tried(*messages: Message) -> str:
        try:
            return render([_QUESTION, *messages], {"tools": tools, "add_generation_prompt": False})
        except InvalidRequest:
            return ""

    def answered(id_: str) -> str:
        result = {"role": "tool", "content": _MARK, "tool_call_id": id_, "name": _NAMES[0]}
        return tried(_calling([id_]), result)

    before, _, after = tried({"role": "assistant", "content": _MARK}).partition(_MARK)
    forms = (_find_form(before, after, tried(_calling(_IDS[:n]))) for n in (2, 1))
    form, sample = next(filter(None, forms), None), answered(_IDS[0])
    if usual.is_harmony:  # a call is a message, and shares no opening with an answer
        form = usual if _ARGUMENTS["key"] + '"}' in sample else None
    shows_tools = _NAMES[0] in before and bool(form or usual != HERMES or HERMES.tag in before)
    needs_short_ids = bool(sample) and not answered("call_with_a_long_id")
    place = _place_for_text(tried, form) if form and form.tag else "in place"
    return ToolSupport(form, shows_tools, _MARK in sample, needs_short_ids, place, sample)


def _place_for_text(
    tried: Callable[..., str], form: CallForm
) -> Literal["in place", "apart", "thought"]:
    def comes_first(message: Message) -> bool:
        return _NAMES[0] in tried(message).partition(_MARK)[2]

    call = _calling(_IDS[:1])
    if comes_first(with_thought(call | {"content": _MARK}, ".")):
        return "in place"
    if _MARK + form.tag in tried({"role": "assistant", "content": _MARK}, call):
        return "apart"
    return "thought" if comes_first(with_thought(call, _MARK)) else "in place"


def with_thought(message: Message, thought: str) -> Message:
    """Templates read a thought under any of three names. Some write a block for any `thinking`."""
    names = ["reasoning_content", "reasoning", *["thinking"] * bool(thought)]
    return message | dict.fromkeys(names, thought)


def _calling(ids: Sequence[str]) -> Message:
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for id_, name in zip(ids, _NAMES, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _find_form(before: str, after: str, called: str) -> CallForm | None:
    """`before` and `after` are what the template writes around an answer of plain text."""
    differing = (at for at, (a, b) in enumerate(zip(before, called, strict=False)) if a != b)
    shared = re.sub(r"<[^<>\s]*\Z", "", before[: next(differing, len(before))])
    written, end = called[len(shared) :], ""
    if written.endswith(after):
        written = written.removesuffix(after)
    elif last := re.search(rf"({_TAG})\s*\Z", written):
        written, end = written[: last.start()], last[1]
    written = re.sub(r"\A\s*<think>\s*</think>", "", written)
    written = re.sub("|".join(_IDS), CALL_ID, written)
    quoted = re.search(rf"\{{key:({_TAG})word", written)
    syntaxes = [HERMES, HERMES._replace(syntax="xml")]
    syntaxes += [HERMES._replace(syntax="gemma", quote=quoted[1])] if quoted else []
    syntaxes += [HERMES._replace(syntax="python", quote=mark) for mark in "'\""]
    for form in syntaxes:
        value = re.escape(form.spell(_ARGUMENTS))
        shape = (
            rf"(?P<lead>\s*)(?P<tag>{_TAG}|(?=\[?\{{))(?P<opening>.*?){_NAMES[0]}(?P<middle>.*?)"
            rf"{value}(?:(?P<between>.+?){_NAMES[1]}(?P=middle){value})?(?P<closing>.*)"
        )
        match = re.fullmatch(shape, written, re.DOTALL)
        if match and not any(name in match["closing"] for name in _NAMES):
            parts: dict[str, Any] = match.groupdict()
            return form._replace(**parts, end=end)
    return None


def in_python(value: Any, quote: str) -> str:
    """Python's literal for a JSON value. Its strings have `quote`, and only JSON's escapes."""
    if isinstance(value, dict):
        pairs = (f"{in_python(key, quote)}: {in_python(value[key], quote)}" for key in value)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(in_python(each, quote) for each in value) + "]"
    if isinstance(value, str) and quote == "'":
        return "'" + _dump(value)[1:-1].replace('\\"', '"').replace("'", "\\'") + "'"
    return _dump(value) if isinstance(value, str) else str(value)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
