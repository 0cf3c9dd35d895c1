import json
import random

import jsonschema
import numpy as np
import pytest

from remask.tasks import prepare, prompt_ids
from remask.text.tools.parser import CallReader
from remask_client import InvalidRequest, Reply, Request, Update
from tests import tiny
from tests.tasks.templates import FORMATS, NotAllowedError, answer, model_with, reply_to

ASK = [{"role": "user", "content": "Hi"}]
STOP = {"type": "object", "properties": {"at": {"type": "string"}, "Wait": {"type": "number"}}}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer", "minimum": 1},
    "code": {"type": "string", "pattern": "^[0-9]+$"},
    "urgent": {"type": "boolean"},
    "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
    "label": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
VALUES = {
    "text": 'Two lines,\n"quoted" \\ <é> {a:[1]}\n',
    "count": 2,
    "code": "2",
    "urgent": True,
    "stops": [{"at": "a,b", "Wait": 1.5}, {}],
    "label": None,
}


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("send", PROPERTIES, required=["count"], **{"$defs": {"stop": STOP}}),
    tool("send_all", {}),
]


@pytest.fixture(params=FORMATS)
def model(request, tiny_bundle):
    return model_with(FORMATS[request.param], tiny_bundle)


def written(model, *calls):
    """What the template itself writes for these calls."""
    listed = [
        {"id": f"abcdEFG0{n}", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    chat = [{"role": "assistant", "content": "", "tool_calls": listed}]
    text = model.tokenizer.render(chat, {"add_generation_prompt": False})
    return text.removeprefix("<|start|>assistant\n").removesuffix("<|end|>")


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_templates_own_calls_are_allowed_and_stream(model, choice):
    calls = [("send", VALUES), ("send_all", {})][
        : 2 if model.tokenizer.tool_support.form.between else 1
    ]
    updates = answer(model, written(model, *calls), messages=ASK, tools=TOOLS, tool_choice=choice)
    reply = Reply.join(updates)
    assert (reply.text, calls_of(reply)) == ("", calls)
    assert max(len(piece.arguments) for each in updates for piece in each.tool_calls) < 16


def test_calls_read_the_same_however_the_text_is_cut(model):
    text, form = written(model, ("send", VALUES)), model.tokenizer.tool_support.form
    for seed in range(30):
        cuts = sorted(random.Random(seed).sample(range(len(text)), seed))
        reader = CallReader(form, TOOLS)
        pieces = (text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
        reply = Reply.join(Update(reader.push(each), tool_calls=reader.take()) for each in pieces)
        assert (reply.text, calls_of(reply)) == ("", [("send", VALUES)])


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"count": 0},
        {"count": 1, "code": "x"},
        {"count": 1, "zone": 1},
        {"count": 1, "stops": [1]},
    ],
)
def test_arguments_outside_the_schema_are_not_allowed(model, arguments):
    with pytest.raises(NotAllowedError):
        answer(model, written(model, ("send", arguments)), messages=ASK, tools=TOOLS)


@pytest.mark.parametrize("name", ["xml", "gemma", "python"])
def test_whatever_the_grammar_allows_parses_to_valid_arguments(name, tiny_bundle):
    short = {"type": "string", "maxLength": 3}
    properties = {
        "a": {"enum": ["1", 2, None, True, [1, "x"]]},
        "b": {"type": ["string", "boolean"], "minLength": 1, "maxLength": 4},
        "c": {
            "type": "array",
            "prefixItems": [short],
            "items": {"const": 1},
            "minItems": 2,
            "maxItems": 3,
        },
        "d": {"anyOf": [{"type": "null"}, {"$ref": "#"}]},
        "e": {"type": "string", "format": "ipv6"},
        "f": {"type": "string", "format": "date"},
        "h": {"type": "object", "properties": {"it's": short}, "additionalProperties": False},
        "g": {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 12}]},
    }
    tools = [tool("f", properties, required=["g"], additionalProperties=False)]
    model, chance = model_with(FORMATS[name], tiny_bundle), random.Random(0)
    request = Request.of(
        messages=ASK, tools=tools, tool_choice=tools[0], reasoning_effort="instant"
    )
    for _ in range(25):
        prepared = prepare(request, model)
        for _ in range(3000):
            bits = np.frombuffer(prepared.constraint.bitmask(), np.uint8)
            token = int(chance.choice(np.flatnonzero(np.unpackbits(bits, bitorder="little"))))
            if token == tiny.END or prepared.constraint.is_complete:
                break
            prepared.constraint.advance(token)
            prepared.parser.add_answer([token])
        arguments = json.loads("".join(piece.arguments for piece in prepared.parser.take_calls()))
        schema = tools[0]["function"]["parameters"]
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("schema", [{"type": "array", "uniqueItems": True}, {"$ref": "far.json"}])
def test_a_schema_that_cannot_be_enforced_names_its_tool(model, schema):
    odd = tool("odd", {"x": schema})
    warning = prepare(Request(messages=ASK, tools=[odd]), model).warning
    assert f"{list(schema)[-1]} in parameters of odd" in warning
    call = ("odd", {"x": [1]})
    assert calls_of(reply_to(model, written(model, call), messages=ASK, tools=[odd])) == [call]
    odd["function"]["strict"] = True
    request = Request.of(messages=ASK, tools=[*TOOLS, odd])
    with pytest.raises(InvalidRequest, match="parameters of odd"):
        prepare(request, model)
    assert prompt_ids(request, model)  # which compiles no grammar


def test_a_fixed_integer_beyond_a_floats_digits_is_exact(model):
    big = 2**53 + 1
    items = {"type": "array", "items": {"properties": {"n": {"enum": [1, -big]}}}}
    properties = {"id": {"const": big}, "more": items, "size": {"type": "number"}, "stop": STOP}
    options = {"messages": ASK, "tools": [tool("f", properties, required=["id"])]}
    right = {"id": big, "more": [{"n": -big}, {"n": 1}], "size": 1.5, "stop": {"at": "x"}}
    assert calls_of(reply_to(model, written(model, ("f", right)), **options)) == [("f", right)]
    for wrong in ({"id": big - 1}, {"id": big, "more": [{"n": 1 - big}]}):
        with pytest.raises(NotAllowedError):
            answer(model, written(model, ("f", wrong)), **options)


@pytest.mark.parametrize("name", ["xml", "gemma", "python"])
def test_an_argument_that_must_be_a_number_and_an_integer_is_an_integer(name, tiny_bundle):
    model, both = model_with(FORMATS[name], tiny_bundle), [{"type": "number"}, {"type": "integer"}]
    options = {"messages": ASK, "tools": [tool("f", {"n": {"allOf": both}}, required=["n"])]}
    call = ("f", {"n": 2})
    assert calls_of(reply_to(model, written(model, call), **options)) == [call]
    for wrong in ({"n": 2.5}, {}):
        with pytest.raises(NotAllowedError):
            answer(model, written(model, ("f", wrong)), **options)


def record(**names):
    keys = {"type": "string", **names}
    return {"type": "object", "propertyNames": keys, "additionalProperties": {"type": "boolean"}}


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "number", "minimum": -1.7976931348623157e308}, -2.5, "x"),
        ({"type": "number", "minimum": 0, "maximum": 3.4028235e38}, 2.5, -1),
        ({"type": "number", "minimum": -(2**63), "maximum": 2**63}, -2.5, "x"),
        ({"type": ["integer", "null"], "minimum": -(2**63), "maximum": 2**63 - 1}, -7, 1.5),
        ({"type": "string", "maxLength": 2**53 - 1}, "x", 1),
        ({"type": "array", "maxItems": 2**31 - 1}, [1], 1),
        (record(), {"a": True}, {"a": 1}),
        (record(enum=["a", "b"]), {"b": True}, {"c": True}),
        (record(pattern="^a+$"), {"aa": True}, {"b": True}),
        (record(minLength=2), {"ab": True}, {"a": True}),
    ],
)
def test_what_schema_generators_write_is_enforced(schema, right, wrong, tiny_bundle):
    model = model_with(FORMATS["hermes"], tiny_bundle)
    options = {"messages": ASK, "json_schema": {"properties": {"x": schema}}}
    assert json.loads(reply_to(model, json.dumps({"x": right}), **options).text) == {"x": right}
    with pytest.raises(NotAllowedError):
        answer(model, json.dumps({"x": wrong}), **options)


@pytest.mark.parametrize("text", ["north", ""])
def test_an_xml_value_may_be_closed_on_its_own_line(text, tiny_bundle):
    model, call = model_with(FORMATS["xml"], tiny_bundle), ("send", VALUES | {"text": text})
    closed = written(model, call).replace("\n</parameter>", "</parameter>")
    assert calls_of(reply_to(model, closed, messages=ASK, tools=TOOLS)) == [call]


def test_an_answer_in_json_is_no_call(model):
    text = '{"name": "sender", "parameters": {}}'
    schema = {"properties": {"name": {"type": "string"}, "parameters": {"type": "object"}}}
    for options in ({}, {"json_schema": schema}):
        options |= {"messages": ASK, "tools": TOOLS}
        reply = reply_to(model, text, **options)
        assert (reply.text, calls_of(reply)) == (text, [])
        reply = reply_to(model, written(model, ("send", VALUES)), **options)
        assert calls_of(reply) == [("send", VALUES)]


@pytest.mark.parametrize("name", ["hermes", "xml", "mistral list", "gemma", "python"])
def test_required_calls_end_at_a_repeat_or_before_the_limit(name, tiny_bundle):
    model = model_with(FORMATS[name], tiny_bundle)
    calls = [("send", {"count": n}) for n in (1, 12, 1, 3)]
    text, options = written(model, *calls), {"messages": ASK, "tools": TOOLS}
    assert calls_of(reply_to(model, text, **options)) == calls
    options["tool_choice"] = "required"
    assert calls_of(reply_to(model, text, **options)) == calls[:2]
    room = len(model.tokenizer.encode_suffix(written(model, calls[0]))) + 2
    assert calls_of(reply_to(model, text, max_tokens=room, **options)) == calls[:1]


@pytest.mark.parametrize("name", ["hermes", "xml", "llama", "mistral args", "gemma", "python"])
def test_a_tool_loop_renders_again_what_the_model_wrote(name, tiny_bundle):
    model, chat, cached = model_with(FORMATS[name], tiny_bundle), list(ASK), []
    thoughts = {"gemma": "<|channel>thought\nSo.\n<channel|>", "llama": "", "mistral args": ""}
    thoughts["python"] = "<think>So.</think>"
    thought = thoughts.get(name, "<think>\nSo.\n</think>\n\n")
    for turn in range(1, 11):
        prompt = prompt_ids(Request.of(messages=chat, tools=TOOLS), model)
        assert prompt[: len(cached)] == cached
        text = thought + written(model, ("send", VALUES | {"count": turn}))
        reply = reply_to(model, text, messages=chat, tools=TOOLS)
        assert reply.reasoning == ("So." if thought else "")
        cached = prompt + model.tokenizer.encode_suffix(text)
        function = {"name": "send", "arguments": reply.tool_calls[0].arguments}
        calls = [{"id": f"call_{turn}", "function": function}]
        chat.append({"role": "assistant", "reasoning": reply.reasoning, "tool_calls": calls})
        chat.append({"role": "tool", "tool_call_id": f"call_{turn}", "content": "Sent"})


def test_a_history_that_the_template_would_refuse_reaches_the_model(model):
    given = {"call_number_one": '{"text": "first"}', "2": '{"text": "cut of'}
    calls = [{"id": k, "function": {"name": "send", "arguments": v}} for k, v in given.items()]
    results = [{"role": "tool", "tool_call_id": k, "content": f"result {k}"} for k in given]
    chat = [*ASK, {"role": "assistant", "tool_calls": calls}, *results]
    text = model.tokenizer.spell(prompt_ids(Request.of(messages=chat, tools=TOOLS), model))
    for part in ("Have", "first", "cut of", "tool\nresult call_number_one", "tool\nresult 2"):
        assert part in text


def python_call(arguments):
    return f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        ("'it's 'so''", "it's 'so'"),
        (r"'a\', b=\'c\')'", "a', b='c')"),
        (r'"say \"it\'s\", (é)"', 'say "it\'s", (é)'),
        (r"'\n\\n\x41\u00e9\ud83d\ude00\d'", "\n\\nAé😀\\d"),
        ("''", ""),
        ("-1.5e-07", -1.5e-7),
        ("[True, false, None, null, 'None']", [True, False, None, None, "None"]),
        ("""{'a': ["it's"], "b": {}}""", {"a": ["it's"], "b": {}}),
    ],
)
def test_an_argument_in_python_is_read_as_a_literal(literal, value, tiny_bundle):
    model, tools = model_with(FORMATS["python"], tiny_bundle), [tool("f", {"x": {}, "-n": {}})]
    reply = reply_to(model, python_call(f"x={literal}, -n=1"), messages=ASK, tools=tools)
    assert calls_of(reply) == [("f", {"x": value, "-n": 1})]


@pytest.mark.parametrize("arguments", ["x=open('a')", "x=1+1", "x=y", "1", r"x='\ud83d'"])
def test_python_that_is_no_literal_is_not_allowed(arguments, tiny_bundle):
    model = model_with(FORMATS["python"], tiny_bundle)
    with pytest.raises(NotAllowedError):
        answer(model, python_call(arguments), messages=ASK, tools=[tool("f", {"x": {}})])


def test_a_pattern_of_several_lines_takes_the_string_that_has_escapes(tiny_bundle):
    model, lines = model_with(FORMATS["python"], tiny_bundle), {"pattern": r"^a\n.+$"}
    options = {"messages": ASK, "tools": [tool("f", {"x": {"type": "string", **lines}})]}
    reply = reply_to(model, python_call(r'x="a\n\\"'), **options)
    assert calls_of(reply) == [("f", {"x": "a\n\\"})]
    with pytest.raises(NotAllowedError, match=r"x='$"):
        answer(model, python_call("x='a\nb'"), **options)
