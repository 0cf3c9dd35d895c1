import json
import random

import jsonschema
import pytest

from remask.loading.models import prepare_bundle
from remask.text.tools.formats import HERMES
from remask.text.tools.parser import CallReader
from remask_client import InvalidRequest, Reply, Update
from tests import tiny


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("weather", city={"enum": ["北京", 'a"}b']}), tool("roll", dice={"enum": [1, 2]})]
ASK = [{"role": "user", "content": "Hi"}]
CALL = {"id": "1", "type": "function", "function": {"name": "roll", "arguments": '{"dice": 2}'}}
HISTORY = [
    *ASK,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "seven"},
]
TEMPLATE = (
    "{% if tools %}<|start|>Have {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    "<use>{{ c.function.name }}:{{ c.function.arguments | tojson }}</use>"
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def prompt_of(runtime):
    ids = [id_ for batch in runtime.batches for id_ in batch.input_ids.tolist()]
    return tiny.byte_tokenizer().decode(ids)


@pytest.fixture(params=["our prompt", "the template"])
def model(request, probed, tiny_bundle, tmp_path):
    if request.param == "our prompt":
        return probed(tiny_bundle)
    (tiny.write_checkpoint(tmp_path) / "chat_template.jinja").write_text(TEMPLATE)
    return probed(prepare_bundle(tmp_path))


def test_required_calls_fit_their_schemas(model):
    engine, _ = model
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    options = {"messages": ASK, "tools": TOOLS, "tool_choice": "required", "max_tokens": 500}
    replies = [engine.generate(seed=seed, temperature=50, **options) for seed in range(12)]
    finished = [reply for reply in replies if reply.finish_reason == "tool_calls"]
    assert {len(reply.tool_calls) > 1 for reply in finished} == {False, True}
    for reply in finished:
        assert reply.text == ""
        for number, call in enumerate(reply.tool_calls):
            assert call.number == number
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
    single = options | {"parallel_tool_calls": False, "temperature": 50}
    assert {len(engine.generate(seed=seed, **single).tool_calls) for seed in range(12)} == {1}


def test_a_named_tool_is_the_one_called(model):
    choice = {"type": "function", "function": {"name": "roll"}}
    reply = Reply.join(model[0].stream(messages=ASK, tools=TOOLS, tool_choice=choice))
    assert [call.name for call in reply.tool_calls] == ["roll"]


def test_the_model_sees_its_tools_calls_and_results(model):
    engine, runtime = model
    engine.generate(messages=HISTORY, tools=TOOLS, max_tokens=1)
    prompt = prompt_of(runtime)
    is_own = engine.tokenizer.tool_support.form is None
    assert '"name": "weather"' in prompt
    assert ('"roll", "arguments": {"dice": 2}' if is_own else '<use>roll:{"dice": 2}') in prompt
    assert ("<tool_response>\nseven" if is_own else "tool\nseven") in prompt


def test_auto_may_answer_in_text_and_none_must(model):
    for choice in ("auto", "none"):
        reply = model[0].generate(messages=ASK, tools=TOOLS, tool_choice=choice, max_tokens=20)
        assert reply.token_ids
        assert not reply.tool_calls


def test_a_tool_with_a_bad_schema_is_named(engine):
    with pytest.raises(InvalidRequest, match="parameters of odd"):
        engine.generate(messages=ASK, tools=[*TOOLS, tool("odd", x={"type": "thing"})])


def test_calls_read_the_same_however_the_text_is_cut():
    calls = [("a", '{"x": "}\\"\\\\", "y": {}}'), ("b", "{}")]
    text = "One <tool> moment.\n" + HERMES.write(calls)
    for seed in range(50):
        cuts = sorted(random.Random(seed).sample(range(len(text)), seed))
        reader = CallReader(HERMES, [tool("a"), tool("b")])
        pieces = (text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
        reply = Reply.join(Update(reader.push(each), tool_calls=reader.take()) for each in pieces)
        assert reply.text == "One <tool> moment."
        assert [(call.name, call.arguments) for call in reply.tool_calls] == calls


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}, "unique"),
        ({"type": "string", "maxLength": 2, "pattern": "^(?!-)[a-z-]+$"}, "pattern"),
        ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, "oneOf"),
        ({"enum": [1, 2], "not": {"const": 1}}, "not"),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cant_be_enforced(engine, schema, keyword):
    loose = tool("f", x=schema, code={"type": "string", "pattern": "^[xy]{2}$"})
    options = {"messages": ASK, "tool_choice": "required", "parallel_tool_calls": False}
    reply = engine.generate(tools=[loose], **options)
    assert set(json.loads(reply.tool_calls[0].arguments)["code"]) <= {"x", "y"}
    assert keyword in reply.warning
    strict = loose | {"function": loose["function"] | {"strict": True}}
    with pytest.raises(InvalidRequest, match="parameters of f"):
        engine.generate(tools=[strict], **options)
    assert engine.tokenize(messages=ASK, tools=[strict]) == engine.tokenize(
        messages=ASK, tools=[loose]
    )


def test_a_branch_that_nothing_matches_is_left_out(engine):
    optional = tool("f", x={"anyOf": [{"not": {}}, {"const": 7}]})
    reply = engine.generate(messages=ASK, tools=[optional], tool_choice=optional)
    assert (reply.tool_calls[0].arguments, reply.warning) == ('{"x": 7}', None)


@pytest.mark.parametrize("choice", ["required", TOOLS[0]])
def test_a_call_that_is_cut_off_leaks_no_markup(model, choice):
    for limit in (1, 3, 9, 20):
        options = {"tools": TOOLS, "tool_choice": choice, "max_tokens": limit}
        assert model[0].generate(messages=ASK, **options).text == ""


def test_a_long_history_of_calls_is_refused_by_its_size(engine):
    for count, name, message in [(9000, "f", "at most 8192"), (2000, "f" * 100, "characters")]:
        calls = [{"function": {"name": name}}] * count
        with pytest.raises(InvalidRequest, match=message):
            engine.generate(messages=[*ASK, {"role": "assistant", "tool_calls": calls}])
