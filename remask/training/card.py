"""The card beside an adapter or a head: how it was made, and how it did on held-out answers."""

from remask.training.adapt import Report
from remask.training.adapt_head import HeadReport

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


def write_head_card(report: HeadReport, command: str) -> str:
    base, tally = report.base, report.tally
    pairs = enumerate(zip(report.untrained, report.accuracy, strict=True), 1)
    rows = "".join(f"| {n} | {before:.1%} | {after:.1%} |\n" for n, (before, after) in pairs)
    card = f"""\
# DFlash head for {base.model}

- Target revision: `{base.revision}`
- Command: `{command}`
- Data: {report.answers} answers that the target wrote itself
- Training: {tally.steps} steps over {tally.masks} masks, in {tally.seconds / 60:.1f} minutes

On {report.held_out} held-out answers, how often the head's top token is the answer's:

| Place after the anchor | Before training | After |
|---|---|---|
{rows}"""
    (report.folder / CARD_FILE).write_text(card, encoding="utf-8")
    return card
