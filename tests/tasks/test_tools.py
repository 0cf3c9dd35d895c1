import json
import random

import jsonschema
import pytest

from remask.loading.models import prepare_bundle
from remask.text.call_forms import HERMES
from remask.text.tool_calls import CallReader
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
        engine.generate(messages=ASK, tools=[*TOOLS, tool("odd", x={"$ref": "far.json"})])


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
