"""The options of `Request` as keyword arguments, for editors and type checkers."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict


class Options(TypedDict, total=False):
    # scripts/sync_options.py writes the rest of this file.
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    suffix: str | Sequence[int] | None
    task: str | None
    lora: str | None
    max_tokens: int | None
    min_tokens: int | None
    ignore_eos: bool | None
    open_ended: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    logit_bias: Mapping[int, float] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: Sequence[str] | None
    stop_ids: Sequence[int] | None
    logprobs: bool | None
    top_logprobs: int | None
    prompt_logprobs: bool | None
    json_schema: Mapping[str, Any] | type | None
    regex: str | None
    choices: Sequence[str] | None
    tools: Sequence[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    prediction: str | None
    strategy: str | None
    block_size: int | None
    sub_block_size: int | None
    steps_per_block: int | None
    steps: int | None
    threshold: float | None
    edit_threshold: float | None
    max_post_steps: int | None
    entropy_bound: float | None
    remask_threshold: float | None
    width: int | None
    copy_guesses: bool | None
    diffusing: bool | None
    timeout: float | None
    request_id: str | None
    user: str | None
    priority: int | None
    cache_salt: str | None
    tenant: str | None
