"""Drops from a tool's schema what can't be enforced. A tool that is not strict allows that."""

import copy
from collections.abc import Callable, Iterator

from remask.text.json_schema.schemas import Schema, dangles, in_place_of_property_names, subschemas

_NEVER_ENFORCED = {"uniqueItems", "contains", "minContains", "maxContains", "propertyNames"}
_NEVER_ENFORCED |= {"not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_NEVER_ENFORCED |= {"dependencies", "dependentRequired", "dependentSchemas"}
_SOMETIMES_ENFORCED = {"patternProperties", "minProperties", "maxProperties", "multipleOf"}
_SOMETIMES_ENFORCED |= {"propertyNames"}


def loosened(given: Schema, can_match: Callable[[str], bool]) -> Iterator[tuple[Schema, set[str]]]:
    """Ever looser versions, each with the keywords that it no longer enforces everywhere."""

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
    """`fit_schema` has an exact equivalent for these."""
    if key == "propertyNames":
        return in_place_of_property_names(node) is not None
    return (key, node[key]) in (("uniqueItems", False), ("not", {}), ("not", True))
