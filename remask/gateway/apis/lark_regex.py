"""Turns a custom tool's Lark grammar into a regular expression.

A model writes a tool's input as a string, with the escapes of its own call format. A regex can be
enforced inside that string, and a grammar can't. Any grammar without recursion has a regex.
"""

import json
import re
from collections import defaultdict

LONGEST_REGEX = 2**14

_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"""
      ^[ \t]*[?!]?(?P<rule>\w+)(?:\.-?\d+)?[ \t]*:
    | (?P<ignore>%ignore)
    | (?P<skipped>\s | (?://|\#|%import).* | ->\s*\w+)
    | (?P<range>(?P<first>{_STRING})\.\.(?P<last>{_STRING}))
    | (?P<string>(?P<text>{_STRING})(?P<any_case>i\b)?)
    | (?P<regex>/(?P<pattern>(?:\\.|[^/\\\n])+)/(?P<flags>[is]*))
    | (?P<times>~\s*\d+(?:\s*\.\.\s*\d+)? | \{{\d+(?:,\s*\d*)?\}})
    | (?P<name>\w+)
    | (?P<operator>.)
    """,
    re.VERBOSE | re.MULTILINE,
)
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?"} | {same: same for same in ")|?*+"}
_IGNORED = "%ignore"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
# The terminals of `%import common`.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:\\.|[^"\\\n])*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


def lark_to_regex(grammar: str) -> str:
    """Translate a grammar, or raise a `ValueError` that says why it has no regex."""
    try:
        return _Translator(grammar).expand("start")
    except RecursionError:
        raise ValueError("its rules are nested too deep") from None


class _Translator:
    def __init__(self, grammar: str) -> None:
        self._rules: dict[str, list[re.Match[str]]] = defaultdict(list)
        name = ""
        for token in _TOKEN.finditer(grammar):
            if token["rule"]:
                name = token["rule"]
            elif token["ignore"]:
                name = f"{_IGNORED} {token.start()}"
            elif not token["skipped"]:
                self._rules[name].append(token)
        self._regexes = {name: regex for name, regex in _COMMON.items() if name not in self._rules}
        self._open: set[str] = set()
        self._gap = ""  # what may follow each terminal of a rule
        ignored = [self.expand(name) for name in self._rules if name.startswith(_IGNORED)]
        self._gap = f"(?:{'|'.join(ignored)})*" if ignored else ""

    def expand(self, name: str) -> str:
        if name in self._regexes:
            return self._regexes[name]
        if name in self._open:
            raise ValueError(f"the rule {name:.40} is recursive")
        if name not in self._rules:
            raise ValueError(f"it has no rule {name:.40}")
        self._open.add(name)
        regex, gap = "", "" if name.isupper() else self._gap
        for token in self._rules[name]:
            regex += self._translate(token, gap)
            if len(regex) > LONGEST_REGEX:
                raise ValueError("it is too large")
        self._regexes[name] = regex
        return regex

    def _translate(self, token: re.Match[str], gap: str) -> str:
        if token["operator"]:
            if token[0] not in _OPERATORS:
                raise ValueError(f"{token[0]!r} at character {token.start()} is not supported")
            return _OPERATORS[token[0]]
        if token["times"]:
            return "{" + re.sub(r"[\s~{}]", "", token[0]).replace("..", ",") + "}"
        if token["name"] and not token[0].isupper():
            return f"(?:{self.expand(token[0])})"
        if token["name"]:
            terminal = f"(?:{self.expand(token[0])})"
        elif token["range"]:
            terminal = f"[{_literal(token['first'])}-{_literal(token['last'])}]"
        elif token["string"]:
            terminal = f"(?{token['any_case'] or ''}:{_literal(token['text'])})"
        else:
            terminal = f"(?{token['flags']}:{token['pattern']})"
        return f"(?:{terminal}{gap})" if gap else terminal


def _literal(quoted: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$-]", r"\\\g<0>", json.loads(quoted, strict=False))
