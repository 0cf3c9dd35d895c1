"""Reads fine-tuning data, and renders each prompt exactly as the server would."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from remask.tasks.conversation import encode_conversation
from remask.text.input_files.prompt_file import read_rows
from remask.text.input_files.rows import Row
from remask.text.tokenizer import Tokenizer
from remask.training.corpus import Example
from remask_client import InvalidRequest
from remask_client.chat import Message, Tool, read_messages, read_tools
from remask_client.values import read_text

_FAULTS_SHOWN = 20


def read_dataset(
    path: Path, tokenizer: Tokenizer, longest: int, raw: bool, encoding: str | None = None
) -> list[list[Example]]:
    """Each row gives an example for each assistant message. One error lists all bad rows."""
    rows, faults = [], []
    for row in read_rows(path, encoding):
        try:
            rows.append(examples := list(_examples(row, tokenizer, raw)))
            if not examples:
                raise InvalidRequest("there is no assistant message to learn from")
            if (length := max(len(each.prompt + each.answer) for each in examples)) > longest:
                raise InvalidRequest(f"it has {length} tokens, over {longest} (see --max-length)")
        except InvalidRequest as error:
            faults.append(f"\n  line {row.line}: {error}")
    if faults:
        shown = "".join(faults[:_FAULTS_SHOWN]) + "\n  ..." * bool(faults[_FAULTS_SHOWN:])
        raise InvalidRequest(f"{path} has bad rows ({len(faults)}):{shown}")
    return rows


def _examples(row: Row, tokenizer: Tokenizer, raw: bool) -> Iterator[Example]:
    fields: dict[str, Any] = row.value if isinstance(row.value, dict) else {}
    if row.is_from_table and (empty := {"prompt", "completion"} - fields.keys()):
        raise InvalidRequest(f"the row has nothing in a column named {max(empty)}")
    if row.fault or not ("messages" in fields or fields.keys() >= {"prompt", "completion"}):
        raise InvalidRequest(row.fault or 'expected "messages", or "prompt" and "completion"')
    given, first = fields.get("messages"), 1
    if isinstance(fields.get("prompt"), list) and isinstance(fields.get("completion"), list):
        given, first = fields["prompt"] + fields["completion"], len(fields["prompt"]) or 1
    elif given is None:
        prompt, answer = (read_text(key, fields.get(key)) for key in ("prompt", "completion"))
        if not (prompt and answer):
            raise InvalidRequest("the prompt or the completion is empty")
        if raw or not tokenizer.can_chat:
            yield Example(
                tokenizer.encode(prompt), [*tokenizer.encode_literal(answer), tokenizer.end_of_turn]
            )
            return
        given = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    messages, tools = read_messages(given), read_tools(fields.get("tools") or ())
    for at, message in enumerate(messages):
        if at >= first and message["role"] == "assistant" and given[at].get("weight") != 0:
            yield _turn(tokenizer, messages[:at], list(tools), message)


def _turn(
    tokenizer: Tokenizer, before: list[Message], tools: list[Tool], answer: Message
) -> Example:
    prompt, form = encode_conversation(tokenizer, before, tools)
    ids = tokenizer.encode_literal(answer["content"])
    if functions := [call["function"] for call in answer.get("tool_calls", ())]:
        ids += tokenizer.encode_suffix(form.write([(f["name"], f["arguments"]) for f in functions]))
    if not ids:
        raise InvalidRequest(f"messages[{len(before)}] is an empty answer")
    if (marks := tokenizer.think_ids) and tokenizer.thinking_state(prompt) and marks[1] not in ids:
        ids.insert(0, marks[1])  # close the reasoning block that the template opened
    return Example(prompt, [*ids, tokenizer.end_of_turn])
