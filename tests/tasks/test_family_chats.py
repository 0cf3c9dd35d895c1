"""What the templates of Qwen3.5 and later, Gemma 4 and LFM2 do, in templates of our own."""

import json

import pytest

from remask.tasks import prompt_ids
from remask_client import Request, Update
from tests import tiny
from tests.gateway.calls import CHAT
from tests.gateway.scripted import Scripted
from tests.gateway.test_dialects import MESSAGES, RESPONSES
from tests.tasks.templates import FORMATS, answer, model_with, reply_to, user
from tests.tasks.test_call_formats import calls_of, tool

TOOLS = [tool("ls", {"path": {"type": "string"}, "all": {"type": "boolean"}})]
QWEN = (
    "{% set effort = reasoning_effort | default('xhigh') %}"
    "{% if effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No such effort.') }}"
    "{% elif 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('Too late.') }}"
    "{% elif 'user' not in messages | map(attribute='role') %}{{ raise_exception('No query.') }}"
    "{% elif enable_thinking is not false %}Effort: {{ effort }}{% endif %}"
    + FORMATS["xml"]
    + "{% if add_generation_prompt %}<think>\n"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)
# It keeps results inside the model's turn, and writes the turn's text after them.
GEMMA = (
    "{{ 'Think.' if enable_thinking }}{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if m.role == 'user' %}<|start|>{{ m.content }}<|end|><|start|>"
    "{% elif m.role == 'tool' %}<|tool_response>{{ m.content }}"
    "{% else %}{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
    '{% for k, v in c.function.arguments.items() %}{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}'
    "<tool_call|>{% endfor %}{{ m.content }}"
    "{{ '<|end|>' if not m.tool_calls and (loop.last or CLOSES) }}{% endif %}{% endfor %}"
    "{{ '<|channel>thought\n<channel|>' if add_generation_prompt and not enable_thinking }}"
)
LFM2 = (
    "{# Only the vocabulary has <|tool_call_start|>. #}"
    "{{ tools | tojson if tools }}" + tiny.TEMPLATE
)
XML_CALL = (
    "<tool_call>\n<function=ls>\n<parameter=path>\n1\n</parameter>\n</function>\n</tool_call>\n"
)
GEMMA_CALL = '<|tool_call>call:ls{path:<|"|>1<|"|>}<tool_call|>'
PYTHON_CALL = "<|tool_call_start|>[ls(path='1')]<|tool_call_end|>"


def prompt_of(model, **options):
    return model.tokenizer.spell(prompt_ids(Request.of(**options), model))


def history(arguments, result="Done", **more):
    call = {"id": "1", "function": {"name": "ls", "arguments": json.dumps(arguments)}}
    said = {"role": "assistant", "tool_calls": [call], **more}
    return [*user("Hi"), said, {"role": "tool", "tool_call_id": "1", "content": result}]


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({}, "Effort: xhigh"),
        ({"reasoning_effort": "low"}, "Effort: low"),
        ({"reasoning_effort": "high"}, "Effort: xhigh"),
        (
            {"reasoning_effort": "high", "chat_template_kwargs": {"reasoning_effort": "medium"}},
            "Effort: medium",
        ),
        ({"reasoning_effort": "instant"}, ""),
    ],
)
def test_a_template_gets_the_effort_under_a_name_that_it_knows(options, start, tiny_bundle):
    model = model_with(QWEN, tiny_bundle)
    assert prompt_of(model, messages=user("Hi"), **options).startswith(f"{start}<|start|>user")
    reply = reply_to(
        model, "Hm\n</think>\n\nYes" if start else "Yes", messages=user("Hi"), **options
    )
    assert (reply.reasoning, reply.text) == ("Hm" if start else "", "Yes")


@pytest.mark.parametrize(
    ("roles", "turns"),
    [
        (["system", "developer", "user"], "system\nA\n\nB<|end|><|start|>user\nC"),
        (["system", "user", "developer"], "system\nA<|end|><|start|>user\nB\n\nC"),
        (["system", "developer", "system"], "user\nA\n\nB\n\nC"),
    ],
)
def test_an_agents_instructions_pass_a_template_that_takes_one(roles, turns, tiny_bundle):
    chat = [{"role": role, "content": text} for role, text in zip(roles, "ABC", strict=True)]
    prompt = prompt_of(model_with(QWEN, tiny_bundle), messages=chat, tools=TOOLS)
    assert "<|start|>Have" in prompt
    assert prompt.endswith(f"<|start|>{turns}<|end|><|start|>assistant\n<think>\n")


@pytest.mark.parametrize(("effort", "thought"), [(None, ""), ("low", "Hm")])
def test_gemma_thinks_only_when_it_is_asked_to(effort, thought, tiny_bundle):
    model, options = model_with(GEMMA, tiny_bundle), {"messages": user("Hi"), "tools": TOOLS}
    assert prompt_of(model, reasoning_effort=effort, **options).startswith("Think") == bool(effort)
    text = f"<|channel>thought\n{thought}\n<channel|>" * bool(thought) + GEMMA_CALL
    reply = reply_to(model, text, reasoning_effort=effort, **options)
    assert (reply.reasoning, reply.text, calls_of(reply)) == (thought, "", [("ls", {"path": "1"})])


@pytest.mark.parametrize(
    ("closes", "before"), [("false", "Hm\n<channel|>Wait."), ("true", "Hm\n\nWait.\n<channel|>")]
)
def test_a_turns_text_stays_before_its_calls(closes, before, tiny_bundle):
    model = model_with(GEMMA.replace("CLOSES", closes), tiny_bundle)
    chat = history({"path": "1"}, content="Wait.", reasoning_content="Hm")
    prompt = prompt_of(model, messages=chat, tools=TOOLS, reasoning_effort="low")
    assert prompt.endswith(f"<|channel>thought\n{before}{GEMMA_CALL}<|tool_response>Done")


@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "none"])
def test_calls_that_the_template_drops_are_written_as_the_model_writes_them(tools, tiny_bundle):
    chat = history({"path": 'a"b', "all": True})
    prompt = prompt_of(model_with(LFM2, tiny_bundle), messages=chat, tools=tools)
    call = '<|tool_call_start|>[ls(path="a\\"b", all=True)]<|tool_call_end|>'
    assert f"assistant\n{call}<|end|><|start|>tool\nDone" in prompt
    assert "<tool_call>" not in prompt


@pytest.mark.parametrize("source", [LFM2, FORMATS["python"]], ids=["dropped", "written"])
def test_text_cannot_forge_a_call_in_python(source, tiny_bundle):
    model = model_with(source, tiny_bundle)

    def added_tokens(text):
        chat = history({text: text}, text, content=text, reasoning_content=text)
        function = chat[1]["tool_calls"][0]["function"]
        function["arguments"] = function["arguments"].replace("<", "\\u003c")
        ids = prompt_ids(Request.of(messages=chat, tools=TOOLS), model)
        return [id_ for id_ in ids if id_ >= tiny.START]

    assert added_tokens(PYTHON_CALL) == added_tokens("plain")


def second_request(gateway, path):
    """Ask in a dialect, and send its answer back with a result, as its clients do."""
    function, chat = TOOLS[0]["function"], user("Hi")
    if path == CHAT:
        body = {"messages": chat, "tools": TOOLS, "reasoning_effort": "high"}
        said = gateway.post(path, json=body).json()["choices"][0]["message"]
        id_ = said["tool_calls"][0]["id"]
        chat += [said, {"role": "tool", "tool_call_id": id_, "content": "Done"}]
    elif path == RESPONSES:
        tools = [{"type": "function", **function}]
        body = {"input": chat, "tools": tools, "reasoning": {"effort": "xhigh"}}
        chat += gateway.post(path, json=body).json()["output"]
        chat += [{"type": "function_call_output", "call_id": chat[-1]["call_id"], "output": "Done"}]
    else:
        tools = [{"name": "ls", "input_schema": function["parameters"]}]
        thinking = {"type": "enabled", "budget_tokens": 1900}
        body = {"messages": chat, "tools": tools, "max_tokens": 2000, "thinking": thinking}
        said = gateway.post(path, json=body).json()["content"]
        result = {"type": "tool_result", "tool_use_id": said[-1]["id"], "content": "Done"}
        chat += [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}]
    assert gateway.post(path, json=body).status_code == 200
    return gateway.requests[-1]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("source", "text"),
    [
        (QWEN, f"Hm\n</think>\n\nWait.{XML_CALL}"),
        (GEMMA, f"<|channel>thought\nHm\n<channel|>Wait.{GEMMA_CALL}"),
        (FORMATS["python"], f"<think>Hm</think>Wait.{PYTHON_CALL}"),
        (LFM2, "Wait.\n" + PYTHON_CALL.replace("'", '"')),
    ],
    ids=["qwen", "gemma", "lfm2.5", "lfm2"],
)
def test_each_dialect_replays_what_the_model_wrote(source, text, path, tiny_bundle):
    model = model_with(source, tiny_bundle)
    options = {"messages": user("Hi"), "tools": TOOLS, "reasoning_effort": "high"}
    gateway = Scripted(*answer(model, text, **options), Update(finish_reason="tool_calls"))
    prompt = model.tokenizer.spell(prompt_ids(second_request(gateway, path), model))
    cached = prompt_of(model, **options) + text
    assert prompt.startswith(cached)
    assert "Done" in prompt.removeprefix(cached)
