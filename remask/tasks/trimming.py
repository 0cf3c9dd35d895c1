"""Cuts an editor's context down to what fits. Editors send more than small models take."""

from remask.text.tokenizer import Tokenizer

_MOST_CHARACTERS = 16  # a token, on average: text beyond that isn't even tokenised
_STEPS = 16


def first_tokens(tokenizer: Tokenizer, text: str, most: int) -> str:
    """In whole lines, if there is one."""
    kept = text[: most * _MOST_CHARACTERS]
    starts = tokenizer.token_starts(kept)
    kept = kept[: starts[most]] if len(starts) > most else kept
    return text if kept == text else kept[: kept.rfind("\n") + 1] or kept


def last_tokens(tokenizer: Tokenizer, text: str, most: int) -> str:
    """The cut moves in steps as the text grows, so most keystrokes find their prefix cached."""
    if most <= 0:
        return ""
    longest = most * _MOST_CHARACTERS
    kept = text[_round_up(len(text) - longest, longest // 4) :]
    starts = tokenizer.token_starts(kept)
    if cut := _round_up(len(starts) - most, max(most // _STEPS, 1)):
        kept = kept[starts[cut] :]
    line, _, rest = kept.partition("\n")
    return rest if kept != text and len(line) < len(rest) else kept


def _round_up(count: int, step: int) -> int:
    return max(count + -count % step, 0)
