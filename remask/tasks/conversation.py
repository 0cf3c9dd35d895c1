"""Renders a conversation into the prompt that `transformers` would give for it."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, Literal

from remask.tasks.tools import presentations
from remask.text.template import Escaper, occurs_in
from remask.text.tokenizer import Tokenizer
from remask.text.tools.formats import CallForm, with_thought
from remask_client import InvalidRequest
from remask_client.chat import Message, Tool

# A prompt ends by opening the assistant's turn, inside the last message, or after that message.
Ending = Literal["new turn", "continued", "closed"]

_MOST_SEARCHED = 8  # system messages: each takes a search of the whole chat


def encode_conversation(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    variables: Mapping[str, Any] | None = None,
    ending: Ending = "new turn",
    for_template: Callable[[Message], Message] = lambda message: message,
) -> tuple[list[int], CallForm]:
    """The prompt's token ids, and the format in which the model is to write tool calls.

    A template that deletes or joins text could build a control token from a request's fragments.
    So the chat is rendered with each character that can start a control token escaped. Those
    escapes are then undone, unless that would add a control token. Only a template that may
    treat the escaped text differently has to render the chat a second time.

    `for_template` changes each message last, when its text has been escaped.
    """
    messages = messages if tokenizer.shows_names else _with_names(messages, ending)
    tools = list(map(_as_shown, tools))
    strict = tokenizer.escaper(is_strict=True)
    render = partial(_render, tokenizer, messages, tools, variables, ending, for_template)
    strict_text, strict_form = render(strict)
    if strict.is_used and tokenizer.template_may_see_escapes([messages, tools, variables]):
        escaper = tokenizer.escaper()
        text, form = render(escaper)
    else:
        escaper, form = strict, strict_form
        text = strict.restore(strict_text, keep=tokenizer.control_ids)
    if tokenizer.count_control_tokens(text) > tokenizer.count_control_tokens(strict_text):
        return tokenizer.encode_rendered(strict_text, strict), strict_form
    return tokenizer.encode_rendered(text, escaper), form


def _as_shown(tool: Tool) -> Tool:
    function = {key: value for key, value in tool["function"].items() if key != "strict"}
    return {"type": "function", "function": function}


def _with_names(messages: Sequence[Message], ending: Ending) -> list[Message]:
    """Puts the speaker's name before a message's text.

    A model would copy that from its own turns. So a lone assistant's name is told once, at the end
    of the message before its first turn, if there is such a message.
    """
    chat = list(messages)
    named = [n for n, m in enumerate(chat) if m["role"] == "assistant" and m.get("name")]
    roles = ["system", "user", "assistant"]
    if len({chat[n]["name"] for n in named}) == 1 and named[0] > 0:
        name, before = chat[named[0]]["name"], chat[named[0] - 1]
        told = f"{before['content']}\n\n(The assistant's name is {name}.)"
        chat[named[0] - 1] = before | {"content": told}
        roles.remove("assistant")
    whole = len(chat) - (ending == "continued" and chat[-1]["role"] == "assistant")
    return [
        m | {"content": f"{m['name']}: {m['content']}"}
        if n < whole and m["role"] in roles and m.get("name") and m["content"]
        else m
        for n, m in enumerate(chat)
    ]


def _render(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    variables: Mapping[str, Any] | None,
    ending: Ending,
    for_template: Callable[[Message], Message],
    escaper: Escaper,
) -> tuple[str, CallForm]:
    end = secrets.token_hex(16)
    chat = [_hidden(message, escaper, tokenizer) for message in messages]
    if ending == "continued":
        chat[-1]["content"] += f"{end} "
    settings = escaper.hide(variables or {}) | {"add_generation_prompt": ending == "new turn"}
    refusals = []
    for shown in presentations(tokenizer, chat, escaper.hide(tools), escaper):
        given = settings | {"tools": shown.tools or None}
        for arrangement in arrangements(shown.messages):
            arranged = list(map(for_template, arrangement))
            try:
                text = tokenizer.render(arranged, given)
                _check_system_messages(tokenizer, arranged, given, text)
            except InvalidRequest as error:
                refusals.append(escaper.restore(str(error)))
                continue
            return _up_to(end, text) if ending == "continued" else text, shown.form
    raise InvalidRequest(refusals[0])


def _check_system_messages(
    tokenizer: Tokenizer, messages: list[Message], variables: Mapping[str, Any], rendered: str
) -> None:
    """Raise if the template has silently skipped a system message.

    Usually the message's text is in `rendered`, and can have come from nowhere else. Otherwise
    the chat is rendered again, with a marker in place of each system message.
    """
    places = [n for n, m in enumerate(messages) if m["role"] == "system" and m["content"]]

    def is_plainly_shown(n: int) -> bool:
        text = messages[n]["content"].strip()
        others = [messages[:n], messages[n + 1 :], variables, tokenizer.template_source]
        return text in rendered and not occurs_in(text, json.dumps(others))

    if len(places) <= _MOST_SEARCHED and all(map(is_plainly_shown, places)):
        return
    mark, marked = secrets.token_hex(16), list(messages)
    for n in places:
        marked[n] = messages[n] | {"content": f"{mark}{n}."}
    if len(set(re.findall(rf"{mark}(\d+)", tokenizer.render(marked, variables)))) < len(places):
        raise InvalidRequest("the chat template drops a system message")


def _hidden(message: Message, escaper: Escaper, tokenizer: Tokenizer) -> Message:
    """Escape a message. An answer's leading thought keeps its tags, for the template to see."""
    hidden: Message = escaper.hide(message)
    if "reasoning_content" in message:
        return with_thought(hidden, hidden["reasoning_content"])
    if message["role"] == "assistant" and (marks := tokenizer.thought_marks):
        shape = rf"(\s*{re.escape(marks.opening)})(.*?)({re.escape(marks.closing)})(.*)"
        if match := re.fullmatch(shape, message["content"], re.DOTALL):
            thought, answer = escaper.hide([match[2], match[4]])
            hidden["content"] = match[1] + thought + match[3] + answer
    return hidden


def _up_to(end: str, text: str) -> str:
    """The text before the marker `end`, trimmed if the template trimmed the space after it."""
    head, found, rest = text.rpartition(end)
    if not found:
        param = "continue_final_message"
        raise InvalidRequest(f"{param}: the chat template drops the last message", param)
    return head if rest.startswith(" ") else head.rstrip()


def arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Versions of a chat for strict templates: as it is, with one system message, with none.

    A later system message becomes a user message in place, so the turns before it stay cached.
    """
    yield messages
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = list(map(_as_users, messages[len(opening) :]))
    first: list[Message] = []
    if rest and rest[0]["role"] != "user":
        first = [{"role": "user", "content": ""}]
    if (alternating := _joined([*opening, *first, *rest])) != messages:
        yield alternating
    if opening:
        yield _joined([*map(_as_users, opening), *rest])


def _as_users(message: Message) -> Message:
    return message | {"role": "user"} if message["role"] == "system" else message


def _joined(messages: Sequence[Message]) -> list[Message]:
    """Merge consecutive messages of one role, except for tool results and after tool calls."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        run[-1] | {"content": "\n\n".join(each["content"] for each in run if each["content"])}
        for run in runs
    ]
