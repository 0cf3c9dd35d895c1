"""Next edit: rewrites the region around the cursor, with its old text as the prediction."""

import re
from collections import Counter
from functools import partial

from remask.tasks.chat import prepare_chat
from remask.tasks.model import Model, PreparedPrompt
from remask.tasks.trimming import first_tokens, last_tokens
from remask.text.output_parser import OutputParser
from remask.text.stages import Stops, Whole
from remask_client import Request

_CURSOR = "<|cursor|>"
_ANCHOR_LINES, _LONGEST_ANCHOR = 3, 200
_FEW_WORDS = 4
_OVERHEAD = 256  # tokens, for the instructions and the chat around them
_GROWTH = 128  # tokens that a region may gain, beyond doubling


def prepare_edit(request: Request, model: Model) -> PreparedPrompt:
    texts = [m["content"] for m in request.messages or () if m["role"] == "user"]
    text = texts[-1] if texts else ""
    above, opened, rest = text.partition("<|code_to_edit|>")
    marked, closed, below = rest.partition("<|/code_to_edit|>")
    if not (opened and closed):
        prepared = prepare_chat(request, model)
        prepared.warning = "the message has no <|code_to_edit|> region, and was answered as a chat"
        return prepared
    marked = re.sub(r"\A\r?\n|\r?\n\Z", "", marked)
    model.refuse_far_too_long(len(marked))
    region = marked.replace(_CURSOR, "")
    code = region.replace("\r\n", "\n").strip("\n")

    tokenizer = model.tokenizer
    size = len(tokenizer.encode_literal(code))
    share = max(model.context - 3 * size - _GROWTH - _OVERHEAD, 0) // 8
    above, anchor = _split_anchor(above.rpartition("<|current_file_content|>")[2])
    below = below.partition("<|/current_file_content|>")[0]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", anchor + code))])
    seen, edits = (
        _section("recently_viewed_code_snippets", text),
        _section("edit_diff_history", text),
    )
    sections = {
        "Code seen lately": last_tokens(tokenizer, seen, share),
        "The latest edits": last_tokens(tokenizer, edits, 2 * share),
        "Above the region": last_tokens(tokenizer, above, 4 * share),
        "Below it": first_tokens(tokenizer, below, share),
    }
    question = {"role": "user", "content": _question(sections, marked, anchor + code, fence)}
    opening = tokenizer.encode_chat([question], f"{fence}\n{anchor}", enable_thinking=False)
    prompt, lead, constraint = model.heal(opening, most=1)
    stages = [Stops([f"\n{fence}", *_overrun(code, below)]), Whole(partial(_fenced, region))]
    prepared = model.fit(request, prompt, OutputParser(tokenizer.decode, stages, prompt))
    prepared.max_tokens, prepared.constraint = (
        min(prepared.max_tokens, 2 * size + _GROWTH),
        constraint,
    )
    prepared.prediction = tokenizer.encode_literal(f"{lead}{code}\n{fence}")
    if list(sections.values()) != [seen, edits, above, below]:
        cut = f"some of the region's context was left out, to fit {model.context} tokens"
        prepared.warning = "; ".join(filter(None, (prepared.warning, cut)))
    return prepared


def _split_anchor(above: str) -> tuple[str, str]:
    """The last lines above the region. An answer that starts with them seldom goes astray."""
    lines = above.replace("\r\n", "\n").removesuffix("\n").split("\n")
    start = max(len(lines) - _ANCHOR_LINES, 0)
    while sum(map(len, lines[start:])) > _LONGEST_ANCHOR:
        start += 1
    anchor = "".join(f"{line}\n" for line in lines[start:]).lstrip("\n")
    return "\n".join(lines[:start]), anchor


def _overrun(code: str, below: str) -> list[str]:
    """The line below the region, if that tells that a model has written past its end."""
    line = next((line for line in below.splitlines() if line.strip()), "")
    return [f"\n{line}\n"] if re.search(r"\w", line) and line not in code else []


def _is_edit_of(old: str, new: str) -> bool:
    """An answer that loses over half of the words has gone astray, unless they are few."""
    words, kept = (Counter(re.findall(r"\w+", text)) for text in (old, new))
    return bool(new.strip()) and (words - kept).total() <= max(words.total() / 2, _FEW_WORDS)


def _section(tag: str, text: str) -> str:
    inside = text.partition(f"<|{tag}|>")[2].partition(f"<|/{tag}|>")[0]
    return re.sub(r"<\|/?recently_viewed_code_snippet\|>", "", inside)


def _question(sections: dict[str, str], marked: str, code: str, fence: str) -> str:
    texts = {title: text.replace("\r\n", "\n").strip("\n") for title, text in sections.items()}
    parts = [f"{title}:\n{text}" for title, text in texts.items() if text.strip()]
    ask = "Write this region of code again, with the programmer's next edit if one is due."
    before, cursor, _ = marked.partition(_CURSOR)
    if cursor and (line := before.rpartition("\n")[2].strip()):
        ask += f" The cursor is after `{line[-80:]}`."
    return "\n\n".join([*parts, f"{ask} Change nothing else.\n{fence}\n{code}\n{fence}"])


def _fenced(region: str, answer: str, was_cut: bool) -> str:
    """Editors slice on exactly this fence. An answer that is cut off would lose code."""
    code = answer.replace("\r\n", "\n").strip("\n")
    if (
        _is_edit_of(region, code)
        and not was_cut
        and code != region.replace("\r\n", "\n").strip("\n")
    ):
        code = code.replace("\n", "\r\n") if "\r\n" in region else code
        start = len(region) - len(region.lstrip("\r\n"))
        region = region[:start] + code + region[max(len(region.rstrip("\r\n")), start) :]
    return f"```\n{region}\n```"
