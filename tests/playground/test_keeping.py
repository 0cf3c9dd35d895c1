"""Nothing that a person has typed or been told is lost by accident."""

import pytest
from playwright.sync_api import expect

from tests.playground.test_streams import DONE, frame
from tests.servers import serving


def leave_and_go_back(page):
    page.goto(page.url.partition("#")[0] + "version")
    page.go_back()


@pytest.mark.parametrize("leave", [lambda page: page.reload(), leave_and_go_back])
def test_all_is_there_after_leaving_the_page(playground, leave):
    page = playground.page
    playground.replay(frame(1, "**Yes", reasoning_content="Hmm"), frame(2, "**Yes**"), DONE)
    page.get_by_label("Strategy").select_option("autoregressive")
    playground.set(max_tokens=7, temperature="")
    playground.open("JSON")
    page.get_by_label("Prompt").fill("my prompt")
    playground.press("Generate")
    playground.finished()
    playground.open("Chat")
    playground.say("Hi!")
    playground.finished()
    page.get_by_label("Message").fill("my draft")
    leave(page)

    playground.loaded()
    expect(page.get_by_label("Message")).to_have_value("my draft")
    expect(playground.answer.locator("strong")).to_have_text("Yes")
    expect(playground.answer.locator(".reasoning p")).to_have_text("Hmm")
    assert playground.runs() == [("**Yes", 1), ("**", 2)]
    playground.press("Send")
    expect(playground.panel.locator(".answer[aria-busy=false]")).to_have_count(2)
    body = playground.sent[-1]
    assert [each["content"] for each in body["messages"]] == ["Hi!", "**Yes**", "my draft"]
    assert (body["strategy"], body["max_tokens"], "temperature" in body) == (
        "autoregressive",
        7,
        False,
    )
    playground.open("JSON")
    expect(page.get_by_label("Prompt")).to_have_value("my prompt")
    assert playground.finished() == "**Yes**"


def test_a_question_whose_answer_never_came_is_given_back(playground):
    playground.page.route("**/v1/chat/completions", lambda route: None)
    playground.say("Hi!")
    playground.page.reload()
    expect(playground.page.get_by_label("Message")).to_have_value("Hi!")


def test_a_new_chat_can_be_undone_and_is_not_in_the_way_of_send(playground):
    page, questions = playground.page, playground.panel.locator(".question")
    playground.replay(frame(1, "Hello"), DONE)
    playground.say("first")
    playground.finished()
    page.keyboard.press("Tab")
    expect(playground.panel.get_by_role("button", name="Send")).to_be_focused()

    playground.press("New chat")
    playground.press("Undo new chat")
    expect(questions).to_have_text(["first"])
    playground.press("New chat")
    playground.say("second")
    playground.finished()
    page.reload()
    for expected in ("first", "second"):
        playground.press("Previous chat")
        expect(questions).to_have_text([expected])


def test_undo_and_examples_keep_every_typed_text(playground):
    playground.open("Infill")
    field = playground.page.get_by_label("Before the gap")
    for text, then in [("one", "Fibonacci"), ("two", "Count words"), ("three", "Undo")]:
        field.fill(text)
        playground.press(then)
    for expected in ("two", "one", "three"):
        expect(field).to_have_value(expected)
        playground.press("Undo")


def test_a_key_is_kept_and_never_takes_the_focus_from_typing(visit, tmp_path, tiny_bundle):
    with serving(tmp_path, tiny_bundle.path, "--api-key", "k") as server:
        page = visit(server.gateway).page
        key, message = page.get_by_label("API key"), page.get_by_label("Message")
        expect(key).to_be_focused()
        key.fill("wrong")
        message.click()
        expect(page.get_by_role("alert")).to_contain_text("key is wrong")
        page.keyboard.type("still here")
        expect(message).to_have_value("still here")

        page.set_viewport_size({"width": 360, "height": 640})
        page.get_by_role("button", name="Enter a key").click()
        key.fill("k")
        key.press("Enter")
        expect(page.locator("#controls")).to_be_hidden()
        assert message.bounding_box()["width"] > 320
        page.reload()
        expect(page.locator("[name=model] option")).to_have_count(1)
