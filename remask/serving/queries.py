"""Answers the calls that need a model's tokenizer, and no forward pass."""

from collections.abc import Mapping
from typing import Any

from remask.api import Engine
from remask_client import InvalidRequest, Update, wire
from remask_client.values import read_ids, read_text


def answer_query(engine: Engine, values: Mapping[str, Any]) -> Update:
    """`values` are a call's inputs, with one of `wire.QUERIES` as its `query`."""
    query = wire.read_query(values)
    if query == "tokenize":
        request, _ = wire.decode_request(values, engine.tokenizer.can_chat)
        return _tokens(engine.tokenize(**vars(request)))
    if query == "tokenize_bare":
        text = read_text("text_input", values.get("text_input"))
        return _tokens(engine.tokenize_bare(text))
    if query == "chat_template":
        return Update(text=engine.tokenizer.template_source or "", finish_reason="stop")
    ids = list(read_ids("input_ids", values.get("input_ids", ())))
    if query == "detokenize":
        return Update(text=engine.detokenize(ids), finish_reason="stop")
    if query == "token_strings":
        spelt = {id_: engine.detokenize([id_]).encode() for id_ in set(ids)}
        return Update(token_bytes=spelt, finish_reason="stop")
    raise InvalidRequest(f"the query {query} is not one for the tokenizer")


def _tokens(ids: list[int]) -> Update:
    return Update(token_ids=ids, prompt_tokens=len(ids), finish_reason="stop")
