"""Writes the grammar of an answer in gpt-oss's Harmony format: its messages and their headers."""

from collections.abc import Callable, Sequence

from remask.text.harmony import ANALYSIS, ASSISTANT, CHANNEL, END, MESSAGE


def message_rules(
    names: Sequence[str], answer: str | None, is_inside: bool, literal: Callable[[str], str]
) -> str:
    """The rule `start`, which refers to TEXT and to `argumentsN` for each function in `names`.

    `answer` is the body of the final message: a rule, "" for any text, or None if a call must
    come. With `is_inside`, the prompt ends inside that message. A thought is empty here, because
    the `Constraint` keeps its text from the grammar.
    """
    channel, message, another = map(literal, (CHANNEL, MESSAGE, END + ASSISTANT))
    constrain, commentary = f'" "? {literal("<|constrain|>json")}', f'{channel} "commentary"'
    rules = [
        f'final: {channel} "final" ({constrain})? {message} answer',
        f"answer: {answer or f'TEXT? {literal(END)}?'}",
    ]
    starts = [] if answer is None else ["answer" if is_inside else "final"]
    if names:
        # The model writes the channel first, and the template the recipient.
        recipients = (literal(f" to=functions.{name}") for name in names)
        headers = (f"({commentary} {to} | {to} {commentary})" for to in recipients)
        middle = f'({constrain} | " json")? {message}'
        calls = (f"{header} {middle} arguments{n}" for n, header in enumerate(headers))
        rules.append(f"call: {' | '.join(calls)}")
        starts.append(f"{'TEXT? ' * (answer == '')}{another} call" if is_inside else "call")
        if answer == "" and not is_inside:
            starts.append(f"{commentary} {message} TEXT? ({another} (call | final))?")
    thought = "" if is_inside else f"({literal(ANALYSIS)} {another})? "
    return "\n".join([f"start: {thought}({' | '.join(starts)})", *rules])
