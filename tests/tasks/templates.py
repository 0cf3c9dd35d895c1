"""Small chat templates of each kind, and a stand-in for a model that writes a given answer."""

from dataclasses import replace
from functools import cache

from remask.bundle.bundle import Vocabulary
from remask.tasks import PromptBuilder, prepare
from remask.text.tokenizer import Tokenizer
from remask_client import Reply, Request, Update
from tests import tiny

SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"]
GEMMA = ["<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>', "<|channel>", "<channel|>"]
LFM = ["<|tool_call_start|>", "<|tool_call_end|>"]  # ordinary tokens in some vocabularies
HARMONY = ["<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
ORDINARY = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|Human|>", "<code>"]


def template(calls, head="", thought="", opening="", end="<|end|>"):
    return (
        head + "{% if tools is not none %}<|start|>Have {{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + thought + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}{% for c in m.tool_calls %}{% set f = c.function %}"
        + (calls + "{% endfor %}" + end + "{% else %}<|end|>{% endif %}{% endfor %}")
        + ("{% if add_generation_prompt %}<|start|>assistant\n" + opening + "{% endif %}")
    )


_HERMES = "{{ '\n' if loop.index0 }}<tool_call>\n{{ f | tojson }}\n</tool_call>"
_XML = (
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>\n"
)
_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
    "{{ '{' }}{% for k, x in v | dictsort %}{{ ',' if loop.index0 }}{{ k }}:{{ value(x) }}"
    "{% endfor %}}{% elif v is iterable %}[{% for x in v %}{{ ',' if loop.index0 }}{{ value(x) }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_PYTHON = (
    "{{ ', ' if loop.index0 else '<|tool_call_start|>[' }}{{ f.name }}("
    "{% for k, v in f.arguments.items() %}{{ ', ' if loop.index0 }}{{ k }}="
    "{% if v is string %}'{{ v }}'{% else %}{{ v | tojson if v is mapping else v }}{% endif %}"
    "{% endfor %})"
)
_THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
FORMATS = {
    "hermes": template(_HERMES, thought=_THOUGHT),
    "xml": template(_XML, thought=_THOUGHT),
    "llama": template(
        "{% if loop.index0 %}{{ raise_exception('one call a turn') }}{% endif %}"
        "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    ),
    "mistral list": template(
        _SHORT_ID + "{{ ', ' if loop.index0 else '[TOOL_CALLS][' }}{{ dict(f, id=c.id) | tojson }}",
        end="]<|end|>",
    ),
    "mistral args": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "mistral ids": template(
        _SHORT_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
    ),
    "gemma": template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        head=_GEMMA_VALUE,
        thought="<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
        end="<|tool_response>",
    ),
    "python": template(
        _PYTHON, thought="<think>{{ m.thinking }}</think>", end="]<|tool_call_end|><|end|>"
    ),
}


@cache
def tokenizer_for(source):
    tokens = tiny.byte_tokenizer()
    tokens.add_special_tokens(GEMMA if "<|channel>" in source else SPECIAL)
    tokens.add_tokens([] if "<|channel>" in source else ORDINARY)
    tokens.add_tokens(LFM if LFM[0] in source else [])
    tokens.add_special_tokens(HARMONY if HARMONY[0] in source else [])
    return Tokenizer(Vocabulary(tokens.to_str(), source, {}, [tiny.END]))


def model_with(source, bundle):
    tokenizer = tokenizer_for(source)
    architecture = replace(bundle.architecture, vocab=tokenizer.size)
    return PromptBuilder(replace(bundle, architecture=architecture), tokenizer, 1 << 16)


def user(text):
    return [{"role": "user", "content": text}]


class NotAllowedError(Exception):
    pass


def answer(model, text, **options):
    """The updates for a model that writes `text` a token at a time, and then ends its turn."""
    prepared = prepare(Request.of(**{"max_tokens": 2000} | options), model)
    tokens = [*model.tokenizer.encode_suffix(text), model.tokenizer.stop_ids[0]]
    return list(_updates(prepared, tokens))


def reply_to(model, text, **options):
    return Reply.join(answer(model, text, **options))


def _updates(prepared, tokens):
    constraint, parser, text, reasoning = prepared.constraint, prepared.parser, "", ""
    for at, token in enumerate(tokens):
        if constraint and not constraint.allows(token):
            raise NotAllowedError(parser.decode(tokens[: at + 1]))
        is_stop = token in prepared.stop_ids
        if constraint and not is_stop:
            constraint.advance(token)
        if constraint and constraint.thought > at:
            parser.add_thinking([token], trims_answer=True)
        elif not is_stop:
            parser.add_answer([token])
        if is_over := is_stop or parser.stopped:
            parser.close(was_cut=False)
        new = {"reasoning": parser.reasoning[len(reasoning) :], "tool_calls": parser.take_calls()}
        yield Update(parser.text[len(text) :], **new)
        text, reasoning = parser.text, parser.reasoning
        if is_over:
            return
