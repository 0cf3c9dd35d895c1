"""Problems with a known answer: GSM8K's, and the user's own."""

import logging
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from remask.evaluation.problems import CHAT, Problem, chat
from remask.text.input_files.prompt_file import as_messages
from remask.text.input_files.rows import Row
from remask_client import InvalidRequest
from remask_client.chat import read_content
from remask_client.values import read_text

log = logging.getLogger(__name__)

MATCHES = ("contains", "exact", "number")

_NUMBER = r"(?:(?<![A-Za-z\d)])-\$?)?(?:\d+/[1-9]\d*|\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"
# A letter or digit, but not of a script whose words join: Thai, Lao, Burmese, Khmer or CJK.
_LETTER = r"[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
# As a table's export writes it: 1,200, 7.0 or 1e-05. The zeros of 007 or 3.10 may mean something.
_PLAIN_NUMBER = r"-?(?!0[\d,])(\d+|\d{1,3}(,\d{3})+)(\.0+|\.\d+(?<!0)|(\.\d+)?e[-+]\d{1,3})?"
# Numbers in some locales, or in accounts: 2,5, 12 000 and 1.200.000; and 12.000, (7) and 7-.
_SPLIT_NUMBER = r"-?(\d[\d.]*,\d+|\d{1,3}([ '\u2019]\d{3})+([.,]\d+)?|\d{1,3}(\.\d{3}){2,})"
_UNCLEAR_NUMBER = r"-?[1-9]\d{0,2}\.000|\(\d[\d.,]*\)|\d[\d.,]*-"
# Minus signs, and the full-width point and digits of Chinese and Japanese text.
_TO_ASCII = dict(
    zip([0x2212, 0xFF0D, 0xFF0E, *range(0xFF10, 0xFF1A)], "--.0123456789", strict=True)
)
_HOW_TO_WRITE = "If it is a number, write it like -1234.5"
_ANNOUNCED = rf"(?:####|\\boxed\{{|answer is:?)[\s*$\\]*({_NUMBER})"
_ASK = 'Work it out step by step, and end with "The answer is" and the number.'


def final_number(text: str) -> Decimal | None:
    """The last number after a marker such as "answer is", or else the last in the text."""
    text = re.sub(r"\{,\}|,\\!", ",", text).replace("\u2212", "-")
    found = re.findall(_ANNOUNCED, text, re.IGNORECASE) or re.findall(_NUMBER, text)
    return _value(found[-1]) if found else None


def _value(number: str) -> Decimal:
    above, _, below = re.sub("[,$]", "", number).partition("/")
    return Decimal(above) / Decimal(below) if below else Decimal(above)


def gsm8k(row: Row) -> Problem:
    question, answer = (read_text(key, row.value.get(key)) for key in ("question", "answer"))
    if not question.strip():
        raise InvalidRequest("the question is empty")
    right = _required_number(answer)
    return chat(f"{question}\n\n{_ASK}", lambda text: final_number(text) == right, max_tokens=320)


def own(row: Row, match: str) -> Problem:
    """A row of `custom`. Its answer may be a list of alternatives, or a chat's last message."""
    fields, messages = row.value, as_messages(row)
    given: Any = next(
        (fields[k] for k in ("answer", "completion", "expected") if k in fields), None
    )
    if given is None and len(fields.get("messages") or ()) > len(messages):
        given = read_content("the answer", fields["messages"][-1].get("content"))
    rights = given if isinstance(given, list) else [given]
    if not rights or not all(isinstance(r, str | int | float) and str(r).strip() for r in rights):
        raise InvalidRequest('expected an "answer": a text, a number, or a list of them')
    judges = [_judge(right, match) for right in rights]
    for plain in map(_plain, map(str, rights)):
        if _is_split(plain) or re.fullmatch(_UNCLEAR_NUMBER, plain):
            log.warning("Line %d: the answer %s is ambiguous. %s", row.line, plain, _HOW_TO_WRITE)
    body = {"messages": messages, "max_tokens": 256}
    return Problem(CHAT, body, lambda text: any(judge(text) for judge in judges))


def _judge(right: str | float, match: str) -> Callable[[str], bool]:
    if isinstance(right, float):  # without an exponent or trailing zeros
        right = f"{Decimal(repr(right)).normalize():f}"
    if match == "number":
        number = _required_number(str(right))
        return lambda text: final_number(text) == number
    wanted = _plain(str(right))
    if match == "exact":
        return lambda text: _plain(text) == wanted
    if re.fullmatch("[A-Z]", str(right)):  # a choice's letter, and not the word "a"
        return lambda text: bool(re.search(rf"\b{right}\b", text))
    if re.fullmatch(_PLAIN_NUMBER, wanted):
        value, has_exponent = _value(wanted), "e" in wanted  # `_numbers_in` reads no exponent
        return lambda text: (
            value in _numbers_in(_plain(text)) or (has_exponent and _contains(_plain(text), wanted))
        )
    return lambda text: _contains(_plain(text), wanted)


def _required_number(answer: str) -> Decimal:
    if re.fullmatch(_PLAIN_NUMBER, plain := _plain(answer)):
        return _value(plain)
    if _is_split(plain):
        raise InvalidRequest(f"the answer {plain} is ambiguous. {_HOW_TO_WRITE}")
    if (number := final_number(answer)) is None:
        raise InvalidRequest("the answer has no number")
    return number


def _is_split(plain: str) -> bool:
    return bool(re.fullmatch(_SPLIT_NUMBER, plain) and not re.fullmatch(_PLAIN_NUMBER, plain))


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFC", text.casefold()).translate(_TO_ASCII)
    return " ".join(text.split()).removesuffix(".")


def _numbers_in(text: str) -> list[Decimal]:
    alone = rf"(?<!{_LETTER})(?<!\d[.,/])(?>{_NUMBER})(?!{_LETTER}|[.,/]\d)"
    return list(map(_value, re.findall(alone, text)))


def _contains(text: str, part: str) -> bool:
    """A match inside a longer word or number counts only in scripts that have no spaces."""
    before = rf"(?<!{_LETTER})(?<!\d[.,])" if re.match(_LETTER, part) else ""
    before += r"(?<!\W-)(?<!^-)" if part[:1].isdigit() else ""
    after = rf"(?!{_LETTER}|[.,]\d)" if re.search(f"{_LETTER}$", part) else ""
    return bool(re.search(before + re.escape(part) + after, text))
