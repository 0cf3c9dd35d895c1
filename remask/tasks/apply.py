"""Apply: merges an update into a file. The model only chooses, and only among tied places."""

import re
from collections.abc import Sequence

from remask.tasks.chat import prepare_chat
from remask.tasks.model import Model, PreparedPrompt
from remask.text.grammar.constraint import Constraint
from remask.text.merge import Doubt, plan_merge
from remask.text.output_parser import OutputParser
from remask.text.stages import Whole
from remask_client import Request

_LONGEST_EXCERPT = 2000  # characters


def prepare_apply(request: Request, model: Model) -> PreparedPrompt:
    texts = [m["content"] for m in request.messages or () if m["role"] == "user"]
    text = texts[-1] if texts else ""
    if not (parts := _tagged(text) or _labelled(text)):
        prepared = prepare_chat(request, model)
        prepared.warning = "the message has no original code and update, and was answered as a chat"
        return prepared
    merge, tokenizer = plan_merge(*parts), model.tokenizer

    def merged(answer: str, was_cut: bool) -> str:
        return merge.render([int(digit) - 1 for digit in re.findall(r"\d", answer)])

    parser = OutputParser(tokenizer.decode, [Whole(merged)])
    prepared = PreparedPrompt([], 0, model.bundle.stop_ids, parser)
    if not merge.doubts:
        return prepared
    answer_tokens = 4 * len(merge.doubts)
    question = {"role": "user", "content": _question(merge.doubts)}
    if tokenizer.can_chat and tokenizer.follows_grammars:
        prompt = tokenizer.encode_chat([question], enable_thinking=False)
        if len(prompt) + answer_tokens <= model.context:
            picks = ", ".join(f"[1-{len(doubt.options)}]" for doubt in merge.doubts)
            prepared.prompt, prepared.max_tokens = prompt, answer_tokens
            prepared.constraint = Constraint(
                tokenizer.size, prepared.stop_ids, tokenizer.grammars.matching(picks)
            )
    chooser = "the model chose one" if prepared.constraint else "the likeliest was taken"
    prepared.warning = f"a part of the update fits in several places, and {chooser}"
    return prepared


def _tagged(text: str) -> tuple[str, str] | None:
    """Mercury's form. The file itself may spell the tags, so the outermost count."""
    head, _, rest = text.rpartition("<|/original_code|>")
    _, has_original, original = head.partition("<|original_code|>")
    snippet, has_snippet, _ = rest.partition("<|update_snippet|>")[2].rpartition(
        "<|/update_snippet|>"
    )
    return (_inside(original), _inside(snippet)) if has_original and has_snippet else None


def _labelled(text: str) -> tuple[str, str] | None:
    """Continue's form: a fenced block after each label, and then instructions."""
    head, _, rest = text.rpartition("SUGGESTED EDIT:")
    blocks = [head.partition("ORIGINAL CODE:")[2].lstrip(), rest.lstrip()]
    if not all(block.startswith("```") and block.rfind("\n```") > 0 for block in blocks):
        return None
    original, snippet = (block[block.find("\n") + 1 : block.rfind("\n```")] for block in blocks)
    return original, snippet


def _inside(text: str) -> str:
    """The newline after an opening tag and the one before a closing tag belong to the tags."""
    newline = "\r\n" if text.startswith("\r\n") else "\n"
    return text.removeprefix(newline).removesuffix(newline)


def _question(doubts: Sequence[Doubt]) -> str:
    parts = []
    for number, doubt in enumerate(doubts, 1):
        parts.append(f"Change {number}:\n```\n{doubt.hunk[:_LONGEST_EXCERPT]}\n```")
        for place, option in enumerate(doubt.options, 1):
            parts.append(f"Made in place {place}:\n```\n{option[:_LONGEST_EXCERPT]}\n```")
    ask = "Where does each change belong? Answer with the number of its place."
    return "\n\n".join([*parts, ask])
