"""Next edit: rewrites the region around the cursor, with its old text as the prediction."""

import re
from functools import partial

from remask.decoding.canvas import Brief
from remask.tasks.briefing import Model
from remask.tasks.chat import brief_chat
from remask.tasks.trimming import first_tokens, last_tokens
from remask.text.stages import Stops, Whole
from remask.text.transcript import Transcript
from remask_client import Request

_CURSOR = "<|cursor|>"
_OVERHEAD = 160  # tokens, for the instructions and the chat around them
_GROWTH = 128  # tokens that a region may gain, beyond doubling


def brief_edit(request: Request, model: Model) -> Brief:
    texts = [m["content"] for m in request.messages or () if m["role"] == "user"]
    text = texts[-1] if texts else ""
    above, opened, rest = text.partition("<|code_to_edit|>")
    marked, closed, below = rest.partition("<|/code_to_edit|>")
    if not (opened and closed):
        brief = brief_chat(request, model)
        brief.warning = "the message has no <|code_to_edit|> region, and was answered as a chat"
        return brief
    marked = re.sub(r"\A\r?\n|\r?\n\Z", "", marked)
    model.refuse_far_too_long(len(marked))
    region = marked.replace(_CURSOR, "")
    code = region.replace("\r\n", "\n").strip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])

    codec = model.codec
    size = len(codec.encode_literal(code))
    share = max(model.context - 3 * size - _GROWTH - _OVERHEAD, 0) // 8
    above = above.rpartition("<|current_file_content|>")[2]
    sections = {
        "Code seen lately": last_tokens(
            codec, _section("recently_viewed_code_snippets", text), share
        ),
        "The latest edits": last_tokens(codec, _section("edit_diff_history", text), 2 * share),
        "Above the region": last_tokens(codec, above, 4 * share),
        "Below it": first_tokens(codec, below.partition("<|/current_file_content|>")[0], share),
    }
    question = {"role": "user", "content": _question(sections, marked, code, fence)}
    opening = codec.encode_chat([question], f"{fence}\n", enable_thinking=False)
    prompt, lead, guide = model.heal(opening, most=1)
    stages = [Stops([f"\n{fence}"]), Whole(partial(_fenced, region))]
    brief = model.brief(request, prompt, Transcript(codec.decode, stages, prompt))
    brief.max_tokens, brief.guide = min(brief.max_tokens, 2 * size + _GROWTH), guide
    brief.prediction = codec.encode_literal(f"{lead}{code}\n{fence}")
    return brief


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
    """Editors slice on exactly this fence. An answer that is cut off or blank would lose code."""
    code = answer.replace("\r\n", "\n").strip("\n")
    if code.strip() and not was_cut and code != region.replace("\r\n", "\n").strip("\n"):
        code = code.replace("\n", "\r\n") if "\r\n" in region else code
        start = len(region) - len(region.lstrip("\r\n"))
        region = region[:start] + code + region[max(len(region.rstrip("\r\n")), start) :]
    return f"```\n{region}\n```"
