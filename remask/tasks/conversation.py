"""Renders a conversation into the prompt that `transformers` would give for it."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from remask.tasks.roles import arrangements
from remask.tasks.tools import presentations
from remask.text.escaping import Escaper
from remask.text.tokenizer import Tokenizer
from remask.text.tools.formats import CallForm
from remask_client import InvalidRequest
from remask_client.chat import Message, Tool

# A prompt ends by opening the assistant's turn, inside the last message, or after that message.
Ending = Literal["new turn", "continued", "closed"]


def encode_conversation(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    variables: Mapping[str, Any] | None = None,
    ending: Ending = "new turn",
) -> tuple[list[int], CallForm]:
    """The prompt, and the form in which it leads the model to write calls.

    A template that deletes or joins text could make a control token's spelling out of a request's
    fragments. It can't if those are strictly escaped, but then it may not find the text that it
    looks for. So the strict rendering counts only where it has fewer control tokens.
    """
    messages = messages if tokenizer.shows_names else _with_names(messages, ending)
    tools = list(map(_as_shown, tools))
    renderings = [
        (*_render(tokenizer, escaper, messages, tools, variables, ending), escaper)
        for escaper in (tokenizer.escaper(), tokenizer.escaper(is_strict=True))
    ]
    text, form, escaper = min(renderings, key=lambda each: tokenizer.count_control_tokens(each[0]))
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
    escaper: Escaper,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    variables: Mapping[str, Any] | None,
    ending: Ending,
) -> tuple[str, CallForm]:
    end = secrets.token_hex(16)
    chat = [_hidden(message, escaper, tokenizer) for message in messages]
    if ending == "continued":
        chat[-1]["content"] += f"{end} "
    settings = escaper.hide(variables or {}) | {"add_generation_prompt": ending == "new turn"}
    refusals = []
    for shown in presentations(tokenizer, chat, escaper.hide(tools), escaper):
        given = settings | {"tools": shown.tools or None}
        for arranged in arrangements(shown.messages):
            try:
                text = tokenizer.render(arranged, given)
                _check_system_messages(tokenizer, arranged, given)
            except InvalidRequest as error:
                refusals.append(escaper.restore(str(error)))
                continue
            return _up_to(end, text) if ending == "continued" else text, shown.form
    raise InvalidRequest(refusals[0])


def _check_system_messages(
    tokenizer: Tokenizer, messages: list[Message], variables: Mapping[str, Any]
) -> None:
    """Some templates skip a system message without a word. Marks in their place show that."""
    mark, marked = secrets.token_hex(16), list(messages)
    places = [n for n, m in enumerate(messages) if m["role"] == "system" and m["content"]]
    for n in places:
        marked[n] = messages[n] | {"content": f"{mark}{n}."}
    if places:
        shown = set(re.findall(rf"{mark}(\d+)", tokenizer.render(marked, variables)))
        if len(shown) < len(places):
            raise InvalidRequest("the chat template drops a system message")


def _hidden(message: Message, escaper: Escaper, tokenizer: Tokenizer) -> Message:
    """A whole thought at the start of an answer stays one, for the template to keep or drop."""
    hidden: Message = escaper.hide(message)
    if "reasoning_content" in message:
        hidden["reasoning"] = hidden["reasoning_content"]  # templates read either name
    elif message["role"] == "assistant" and (marks := tokenizer.thought_marks):
        shape = rf"(\s*{re.escape(marks.opening)})(.*?)({re.escape(marks.closing)})(.*)"
        if match := re.fullmatch(shape, message["content"], re.DOTALL):
            thought, answer = escaper.hide([match[2], match[4]])
            hidden["content"] = match[1] + thought + match[3] + answer
    return hidden


def _up_to(end: str, text: str) -> str:
    """A template that has trimmed the space after `end` would have trimmed the message's too."""
    head, found, rest = text.rpartition(end)
    if not found:
        raise InvalidRequest("continue_final_message: the chat template drops the last message")
    return head if rest.startswith(" ") else head.rstrip()
