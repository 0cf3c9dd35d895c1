"""The apply task: merges an update into a file. The model only breaks ties between places."""

import re
from collections.abc import Sequence

from remask.tasks.chat import answer_as_chat, last_user_text
from remask.tasks.prompt_builder import PreparedPrompt, PromptBuilder
from remask.text.grammar.constraint import Constraint
from remask.text.merge import Doubt, plan_merge
from remask.text.output_parser import OutputParser
from remask.text.stages import Whole
from remask_client import Request

_LONGEST_EXCERPT = 2000  # characters


def prepare_apply(request: Request, builder: PromptBuilder) -> PreparedPrompt:
    text = last_user_text(request)
    if not (parts := _tagged(text) or _labelled(text)):
        return answer_as_chat(request, builder, "original code and update")
    merge, tokenizer = plan_merge(*parts), builder.tokenizer

    def merged(answer: str, was_cut: bool) -> str:
        return merge.render([int(digit) - 1 for digit in re.findall(r"\d", answer)])

    stop_ids, decode = tokenizer.stop_ids, tokenizer.decode
    prepared = PreparedPrompt([], 0, stop_ids, lambda: OutputParser(decode, [Whole(merged)]))
    if not merge.doubts:
        return prepared
    answer_tokens = 4 * len(merge.doubts)
    question = {"role": "user", "content": _question(merge.doubts)}
    if tokenizer.can_chat and tokenizer.follows_grammars:
        prompt = tokenizer.encode_chat([question], enable_thinking=False)
        if len(prompt) + answer_tokens <= builder.context:
            picks = ", ".join(f"[1-{len(doubt.options)}]" for doubt in merge.doubts)
            prepared.prompt, prepared.max_tokens = prompt, answer_tokens
            matcher = tokenizer.grammars.matching(picks)
            prepared.constraint = Constraint(tokenizer.size, stop_ids, matcher)
    chooser = "the model chose one" if prepared.constraint else "the likeliest was taken"
    prepared.warning = f"a part of the update fits in several places, and {chooser}"
    return prepared


def _tagged(text: str) -> tuple[str, str] | None:
    """Read Mercury's format. The file may itself contain the tags, so take the outermost."""
    head, _, rest = text.rpartition("<|/original_code|>")
    _, has_original, original = head.partition("<|original_code|>")
    _, _, update = rest.partition("<|update_snippet|>")
    snippet, has_snippet, _ = update.rpartition("<|/update_snippet|>")
    return (_inside(original), _inside(snippet)) if has_original and has_snippet else None


def _labelled(text: str) -> tuple[str, str] | None:
    """Read Continue's format: a fenced block after each label, and then instructions."""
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
