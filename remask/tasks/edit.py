"""Next edit: rewrites the region around the cursor, with its old text as the prediction."""

import re
from collections import Counter
from functools import partial

from remask.tasks.chat import answer_as_chat, last_user_text
from remask.tasks.prompt_builder import PreparedPrompt, PromptBuilder, first_tokens, last_tokens
from remask.text.output_parser import OutputParser
from remask.text.stages import Stops, Whole
from remask_client import Request

_CURSOR = "<|cursor|>"
_ANCHOR_LINES, _LONGEST_ANCHOR = 3, 200
_FEW_WORDS = 4
_OVERHEAD = 256  # tokens, for the instructions and the chat around them
_GROWTH = 128  # tokens that a region may gain, beyond doubling


def prepare_edit(request: Request, builder: PromptBuilder) -> PreparedPrompt:
    text = last_user_text(request)
    above, opened, rest = text.partition("<|code_to_edit|>")
    marked, closed, below = rest.partition("<|/code_to_edit|>")
    if not (opened and closed):
        return answer_as_chat(request, builder, "<|code_to_edit|> region")
    marked = re.sub(r"\A\r?\n|\r?\n\Z", "", marked)
    builder.refuse_far_too_long(len(marked))
    region = marked.replace(_CURSOR, "")
    code = region.replace("\r\n", "\n").strip("\n")

    tokenizer = builder.tokenizer
    size = len(tokenizer.encode_literal(code))
    share = max(builder.context - 3 * size - _GROWTH - _OVERHEAD, 0) // 8
    above, anchor = _split_anchor(above.rpartition("<|current_file_content|>")[2])
    below = below.partition("<|/current_file_content|>")[0]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", anchor + code))])
    seen = _section("recently_viewed_code_snippets", text)
    edits = _section("edit_diff_history", text)
    sections = {
        "Code seen lately": last_tokens(tokenizer, seen, share),
        "The latest edits": last_tokens(tokenizer, edits, 2 * share),
        "Above the region": last_tokens(tokenizer, above, 4 * share),
        "Below it": first_tokens(tokenizer, below, share),
    }
    question = {"role": "user", "content": _question(sections, marked, anchor + code, fence)}
    opening = tokenizer.encode_chat([question], f"{fence}\n{anchor}", enable_thinking=False)
    prompt, lead, constraint = builder.heal(opening, most=1)

    def make_parser() -> OutputParser:
        stages = [Stops([f"\n{fence}", *_overrun(code, below)]), Whole(partial(_fenced, region))]
        return OutputParser(tokenizer.decode, stages, prompt)

    prepared = builder.fit(request, prompt, make_parser)
    prepared.max_tokens = min(prepared.max_tokens, 2 * size + _GROWTH)
    prepared.constraint = constraint
    prepared.prediction = tokenizer.encode_literal(f"{lead}{code}\n{fence}")
    if list(sections.values()) != [seen, edits, above, below]:
        prepared.truncated = True
        prepared.warn(f"some of the region's context was left out, to fit {builder.context} tokens")
    return prepared


def _split_anchor(above: str) -> tuple[str, str]:
    """Split off the last lines above the region. Prefilling them keeps the answer on track."""
    lines = above.replace("\r\n", "\n").removesuffix("\n").split("\n")
    start = max(len(lines) - _ANCHOR_LINES, 0)
    while sum(map(len, lines[start:])) > _LONGEST_ANCHOR:
        start += 1
    anchor = "".join(f"{line}\n" for line in lines[start:]).lstrip("\n")
    return "\n".join(lines[:start]), anchor


def _overrun(code: str, below: str) -> list[str]:
    """A stop string for writing past the region: the line below it, if that is distinctive."""
    line = next((line for line in below.splitlines() if line.strip()), "")
    return [f"\n{line}\n"] if re.search(r"\w", line) and line not in code else []


def _is_edit_of(old: str, new: str) -> bool:
    """Whether `new` keeps half of the old words, or loses only a few."""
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
    """The edited region in the fence that editors expect, or the old one if the answer is bad."""
    code = answer.replace("\r\n", "\n").strip("\n")
    is_changed = code != region.replace("\r\n", "\n").strip("\n")
    if is_changed and not was_cut and _is_edit_of(region, code):
        code = code.replace("\n", "\r\n") if "\r\n" in region else code
        start = len(region) - len(region.lstrip("\r\n"))
        region = region[:start] + code + region[max(len(region.rstrip("\r\n")), start) :]
    return f"```\n{region}\n```"
