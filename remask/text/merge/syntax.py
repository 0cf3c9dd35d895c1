"""Language-independent heuristics about a line of code. Callers strip each line first."""

import re

_LOOK = 240  # characters of a line that are read: keeps every pattern cheap on a very long one
_MODIFIERS = (
    r"(?:(?:export|default|async|pub(?:\(\w+\))?|public|private|protected|static|abstract|final) )*"
)
_DEFINITIONS = [
    re.compile(
        _MODIFIERS + r"(?:def|class|function\*?|fn|func(?: \([^)]*\))?|struct|enum|interface"
        r"|trait|impl) (\w+)(?= ?[(:<{\[]|$| (?:extends|implements|for) )"
    ),
    re.compile(_MODIFIERS + r"(?:const|let) (\w+) = (?:async )?(?:\(.*\)|\w+) => [{(]$"),
    re.compile(
        r"(?!(?:if|else|for|foreach|while|switch|catch|return|match|with|try|using)\b)"
        r"(?:[\w<>\[\],:]+[ *&]+){0,5}([\w:]+)\([^()]*\)[^(){}=]*\{$"
    ),
]
_IMPORT = re.compile(r"import |from \S+ import |#include\b|use \S+::|using [\w.]+;|.*= require\(")
_SUBJECT = re.compile(
    r"return\b|from \S+ import|[\w.\[\]\"'$ -]+?(?=(?:: [^=]+)?[-+*/%|&:]?=(?!=))"
    r"|[\w\"'-]+(?=: )"
)
_WORD = re.compile(r"\w+")
_TOKEN = re.compile(r"\w+|\S")
_COMMENT = re.compile(r"\s(?:#|//)")


def defined_name(line: str) -> str | None:
    found = (pattern.match(line, 0, _LOOK) for pattern in _DEFINITIONS)
    return next((match[1] for match in found if match), None)


def is_import(line: str) -> bool:
    return bool(_IMPORT.match(line, 0, _LOOK))


def is_closer(line: str) -> bool:
    return line.startswith(("}", ")", "]", "</")) or line in ("end", "fi", "done", "esac")


def is_preamble(line: str) -> bool:
    """Whether the line belongs to a definition that follows it."""
    return line.startswith(("@", "#", "//", "/*", "*"))


def opens_block(line: str) -> bool:
    return _code(line).endswith((":", "{"))


def leaves(line: str) -> bool:
    return first_word(line) in ("return", "raise", "throw")


def first_word(line: str) -> str:
    match = _WORD.match(line)
    return match[0] if match else ""


def tokens(line: str) -> set[str]:
    return set(_TOKEN.findall(_code(line)))


def likeness(a: str, b: str) -> float:
    """From 0 to 1, where 1 is the same code. Punctuation counts for less than words."""
    if _code(a) == _code(b):
        return 1.0
    ours, theirs = tokens(a), tokens(b)
    return 1.9 * _mass(ours & theirs) / (_mass(ours) + _mass(theirs) or 1)


def same_subject(a: str, b: str) -> bool:
    """Whether both lines set the same name or key, import from one module, or return."""
    ours, theirs = _SUBJECT.match(a, 0, _LOOK), _SUBJECT.match(b, 0, _LOOK)
    return bool(ours and theirs and ours[0].strip() == theirs[0].strip())


def _code(line: str) -> str:
    return _COMMENT.split(line[:_LOOK], 1)[0].rstrip()


def _mass(found: set[str]) -> float:
    return sum(1.0 if token[0].isalnum() or token[0] == "_" else 0.3 for token in found)
