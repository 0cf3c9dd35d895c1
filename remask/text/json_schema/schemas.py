"""Rewrites a JSON Schema so that llguidance can compile it."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from remask_client import InvalidRequest

Schema = dict[str, Any]

# Any other format is only a note, in JSON Schema as here.
_FORMATS = ["date-time", "time", "date", "duration"]
_FORMATS += ["email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
_SINGLE = ["items", "additionalItems", "additionalProperties", "contains", "not", "if", "then"]
_SINGLE += ["else", "propertyNames", "prefixItems", "allOf", "anyOf", "oneOf"]
_NAMED = ("properties", "patternProperties", "definitions", "$defs")
_COMBINING = {"allOf", "oneOf", "not", "if"}
_OF_ROOT = ("$id", "$schema", "x-guidance")
_OPEN = {"additionalProperties", "patternProperties", "minProperties"}
# A mask costs the square of their number, outside llguidance's own limits: 4,000 take 0.2 s.
MOST_OPERATORS = 4000
_EXACT = 2**53 - 1  # llguidance holds numbers as floats
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_WIDEST_NUMBER = 10**18  # llguidance reads a bound's whole part as an int64
_ANY_DOUBLE = 1e308  # a bound from here on only says that the number is a double
_NO_LIMIT = 2**24 - 1  # characters, items or keys: no answer has that many

# One spelling of whitespace, so that keys and punctuation are forced and cost no pass.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_NEVER_ENFORCED = {"uniqueItems", "contains", "minContains", "maxContains", "propertyNames"}
_NEVER_ENFORCED |= {"not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_NEVER_ENFORCED |= {"dependencies", "dependentRequired", "dependentSchemas"}
_SOMETIMES_ENFORCED = {"patternProperties", "minProperties", "maxProperties", "multipleOf"}
_SOMETIMES_ENFORCED |= {"propertyNames"}


def fit_schema(given: Mapping[str, Any]) -> Schema:
    schema = copy.deepcopy(dict(given))
    nodes = subschemas(schema)
    for node in nodes:
        if node.get("format") not in _FORMATS:
            node.pop("format", None)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if node.get("not") in ({}, True):  # nothing matches: Zod's way to write `undefined`
            node.clear()
            node["enum"] = []
        if (equivalent := in_place_of_property_names(node)) is not None:
            del node["propertyNames"]
            node |= equivalent
        _fit_bounds(node)
    check_patterns(regex for node in nodes for regex in _patterns_of(node))
    # A model that may invent keys seldom stops. But parts that combine must stay open.
    if not any(map(_combines, nodes)):
        for node in filter(_names_all_its_keys, nodes):
            node["additionalProperties"] = False
    if "type" not in schema and "properties" in schema:
        schema["type"] = "object"
    return schema | {"x-guidance": _OPTIONS}


def moved(given: Mapping[str, Any], pointer: str) -> Schema:
    """A copy whose references still hold when its root is put at `pointer` in another schema."""
    schema = copy.deepcopy({k: v for k, v in given.items() if k not in _OF_ROOT})
    for node in subschemas(schema):
        if re.match("#(/|$)", str(node.get("$ref"))):
            node["$ref"] = f"#{pointer}{node['$ref'][1:]}"
    return schema


def check_patterns(regexes: Iterable[str]) -> None:
    unescaped = re.sub(r"\\.|\(\?", lambda m: "(" * (m[0] == "(?"), " ".join(set(regexes)))
    if (count := sum(map(unescaped.count, "?*{("))) > MOST_OPERATORS:
        raise InvalidRequest(
            f"a regex, or a schema's patterns together, can have up to {MOST_OPERATORS} "
            f"of ?, *, {{ and (, not {count}"
        )


def without_spent_patterns(
    given: Mapping[str, Any], only_matches_among: Callable[[str, Collection[str]], list[str]]
) -> Mapping[str, Any]:
    """Moves a `patternProperties` entry that can match only listed keys to those keys.

    llguidance would let the model start another key for it, and then allow no way to go on.
    """

    def overlapping(schema: Mapping[str, Any]) -> list[Schema]:
        kinds = ("properties", "patternProperties")
        nodes = subschemas(schema)
        return [n for n in nodes if all(n.get(k) and isinstance(n[k], dict) for k in kinds)]

    if not overlapping(given):
        return given
    schema = copy.deepcopy(given)
    for node in overlapping(schema):
        listed, patterns = node["properties"], node["patternProperties"]
        for regex in list(patterns):
            if keys := only_matches_among(regex, listed):
                wanted = patterns.pop(regex)
                listed |= {key: {"allOf": [listed[key], wanted]} for key in keys}
    return schema


def subschemas(root: Mapping[str, Any]) -> list[Schema]:
    """The schema and all inside it, also where only a `$ref` leads, as to OpenAPI's components."""
    found: dict[int, Schema] = {}
    pending: list[Any] = [root]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            pending += [node[key] for key in _SINGLE if key in node]
            pending += [list(node[k].values()) for k in _NAMED if isinstance(node.get(k), dict)]
            if isinstance(node.get("$ref"), str):
                with suppress(InvalidRequest):
                    pending.append(resolve(node["$ref"], root))
    return list(found.values())


def resolve(reference: str, root: Mapping[str, Any]) -> Any:
    node: Any = root
    try:
        start, *steps = unquote(reference).split("/")
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        start = ""
    if start != "#":
        raise InvalidRequest(f"the $ref {reference:.80} is no JSON pointer into the schema")
    return node


def _patterns_of(node: Schema) -> list[str]:
    keys = node.get("patternProperties")
    found = [node.get("pattern"), *(keys if isinstance(keys, dict) else ())]
    return [regex for regex in found if isinstance(regex, str)]


def in_place_of_property_names(node: Schema) -> Schema | None:
    """Keywords that llguidance knows and that say the same, for what `z.record()` writes."""
    names = {} if node.get("propertyNames") is True else node.get("propertyNames")
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    if not (rules := names.keys() - {"type", "title", "description"}):
        return {}
    if node.keys() & {"properties", "patternProperties"}:
        return None
    values, closed = node.get("additionalProperties", True), {"additionalProperties": False}
    if rules == {"enum"} and isinstance(names["enum"], list):
        return {"properties": {k: values for k in names["enum"] if isinstance(k, str)}, **closed}
    if rules == {"pattern"} and isinstance(names["pattern"], str):
        return {"patternProperties": {names["pattern"]: values}, **closed}
    if rules <= {"minLength", "maxLength"}:
        length = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
        return {"patternProperties": {f"^(?s:.){{{length}}}$": values}, **closed}
    return None


def _fit_bounds(node: Schema) -> None:
    """Drops the bounds that limit nothing, and narrows those too wide for llguidance."""
    for key in ("maxLength", "maxItems", "maxProperties"):
        if isinstance(node.get(key), int | float) and node[key] >= _NO_LIMIT:
            del node[key]
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    widest = _EXACT if "integer" in types and "number" not in types else _WIDEST_NUMBER
    for key, sign in _BOUNDS.items():
        if isinstance(node.get(key), int | float) and sign * node[key] > widest:
            if sign * node[key] >= _ANY_DOUBLE:
                del node[key]
            else:
                node[key] = sign * widest


def wide_constants(schema: Mapping[str, Any]) -> list[tuple[Schema, str]]:
    """Each `const` or `enum`, with its node, that has an integer which llguidance would round."""
    nodes = subschemas(schema)
    return [(n, key) for n in nodes for key in ("const", "enum") if _has_inexact(n.get(key))]


def without_wide_constants(given: Schema) -> Schema:
    schema = copy.deepcopy(given)
    for node, key in wide_constants(schema):
        del node[key]
    return schema


def dangles(node: Schema, root: Schema) -> bool:
    """Whether the node has a `$ref` that leads to nothing in `root`."""
    try:
        resolve(str(node.get("$ref", "#")), root)
    except InvalidRequest:
        return True
    return False


def without_dangling_references(given: Schema) -> Schema:
    schema = copy.deepcopy(given)
    for node in subschemas(schema):
        if dangles(node, schema):
            del node["$ref"]
    return schema


def _has_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT + 1


def _combines(node: Schema) -> bool:
    refers, has_keys = node.keys() & {"anyOf", "$ref"}, node.keys() & {"properties", "required"}
    return bool(node.keys() & _COMBINING or (refers and has_keys))


def _names_all_its_keys(node: Schema) -> bool:
    named, required = node.get("properties"), node.get("required", [])
    if not (named and isinstance(named, dict) and isinstance(required, list)):
        return False
    return not node.keys() & (_OPEN | {"const", "enum"}) and all(str(k) in named for k in required)


def loosened(given: Schema, can_match: Callable[[str], bool]) -> Iterator[tuple[Schema, set[str]]]:
    """Yield ever looser schemas for a non-strict tool, each with the keywords that it dropped."""

    def never_enforced(node: Schema) -> set[str]:
        found = {key for key in node.keys() & _NEVER_ENFORCED if not _is_harmless(node, key)}
        found |= {"$ref"} if dangles(node, schema) else set()
        is_too_hard = isinstance(node.get("pattern"), str) and not can_match(node["pattern"])
        return found | ({"pattern"} if is_too_hard else set())

    schema, dropped = copy.deepcopy(given), set[str]()
    for choose in (never_enforced, lambda n: {"oneOf"}, lambda n: _SOMETIMES_ENFORCED):
        found = [(node, key) for node in subschemas(schema) for key in choose(node) & node.keys()]
        for node, key in found:
            value = node.pop(key)
            if key == "oneOf":
                node.setdefault("anyOf", value)
            elif key == "patternProperties":
                node["additionalProperties"] = True
        if found:
            dropped |= {key for _, key in found}
            yield schema, dropped


def _is_harmless(node: Schema, key: str) -> bool:
    """Whether `fit_schema` has an exact equivalent for this keyword."""
    if key == "propertyNames":
        return in_place_of_property_names(node) is not None
    return (key, node[key]) in (("uniqueItems", False), ("not", {}), ("not", True))
