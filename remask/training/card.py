"""The card beside an adapter: how it was made, and how it did on held-out answers."""

from remask.training.adapt import Report

CARD_FILE = "CARD.md"


def write_card(report: Report, command: str) -> str:
    base, tally = report.adapter.base, report.tally
    rows = "".join(f"| {n} | {share:.1%} |\n" for n, share in enumerate(report.accuracy, 1))
    card = f"""\
# Denoising adapter for {base.model}

- Base revision: `{base.revision}`
- Command: `{command}`
- Data: {report.answers} answers that the base model wrote itself
- Training: {tally.steps} steps over {tally.masks} masks, in {tally.seconds / 60:.1f} minutes

On {report.held_out} held-out answers, how often a mask's top token is the base model's:

| Mask of the block | Right |
|---|---|
{rows}"""
    report.adapter.path.with_name(CARD_FILE).write_text(card, encoding="utf-8")
    return card
