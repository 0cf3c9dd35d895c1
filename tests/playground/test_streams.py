"""Frames that are written out here, so that what the page makes of them is known exactly."""

import pytest
from playwright.sync_api import expect

DONE = "[DONE]"
MASK = ("░", "mask")


def frame(passes, settled, *unsettled, **delta):
    content = settled + "".join(text for text, _ in unsettled)
    meta = {"passes": passes, "completion_tokens": 2 * passes, "unsettled": unsettled}
    return {"choices": [{"delta": {"content": content, **delta}}], "diffusion_meta": meta}


def test_text_has_the_pass_that_accepted_it(playground):
    playground.replay(
        frame(1, "", MASK, MASK),
        frame(2, "你好", ("🌍", "guess"), MASK),
        frame(3, "你好", MASK, ("界", "guess")),
        frame(4, "你好世界░ 👍", MASK),
        frame(5, "你好世界░ 👍🏽!\n  ok"),
        DONE,
    )
    playground.say("Hi!")
    playground.finished()

    assert playground.runs() == [("你好", 2), ("世界░ ", 4), ("👍🏽!\n  ok", 5)]


def test_reasoning_and_warnings_are_shown_as_text(playground):
    closing = {"choices": [{"delta": {}, "finish_reason": "stop"}], "warning": "<b>cut</b>"}
    playground.replay(
        frame(1, "", MASK, reasoning_content="<b>Let me "),
        frame(2, "Yes", reasoning_content="think</b>"),
        closing,
        DONE,
    )
    playground.say("Hi!")

    assert playground.finished() == "Yes"
    expect(playground.answer.locator(".reasoning p")).to_have_text("<b>Let me think</b>")
    expect(playground.answer.locator(".note")).to_have_text("<b>cut</b>")


@pytest.mark.parametrize(
    ("ending", "message"),
    [([{"error": {"message": "<b>failed</b>"}}, DONE], "<b>failed</b>"), ([], "was lost")],
)
def test_a_stream_that_fails_keeps_what_was_accepted(playground, ending, message):
    playground.replay(frame(1, "So far", (" so", "guess"), MASK), *ending)
    playground.say("Hi!")

    assert playground.finished() == "So far"
    expect(playground.answer.get_by_role("alert")).to_contain_text(message)
