"""What keeps a person's work safe and in view: undo, copy, recovery, and a small screen."""

import json

import pytest
from playwright.sync_api import expect

from tests.playground.test_streams import DONE, frame

PHONE = {"viewport": {"width": 360, "height": 560}}


def refuse(page, path, status, code, message="refused"):
    error = {"error": {"message": message, "code": code}}
    page.route(f"**/v1/{path}", lambda route: route.fulfill(status=status, json=error))


def test_a_page_that_opens_during_a_restart_recovers_by_itself(visit, server):
    playground = visit(server.gateway, lambda p: refuse(p, "models", 503, "service_unavailable"))
    page, banner = playground.page, playground.page.locator("#trouble")
    expect(banner).to_contain_text("may be starting or restarting")
    page.unroute("**/v1/models")
    playground.loaded()
    expect(banner).to_be_hidden()

    for path in ("models", "chat/completions"):
        refuse(page, path, 502, None, "upstream 10.0.0.7:8001")
    playground.say("Hi!")
    expect(banner).to_contain_text("reconnects by itself")
    expect(playground.answer.get_by_role("alert")).to_contain_text("not available")
    expect(page.get_by_label("Message")).to_have_value("Hi!")


def test_a_double_click_sends_once_and_the_answer_can_be_copied(visit, server):
    playground = visit(server.gateway, permissions=["clipboard-read", "clipboard-write"]).loaded()
    page = playground.page
    playground.set(max_tokens=12)
    page.get_by_label("Message").fill("Write binary search in Python.")
    playground.panel.get_by_role("button", name="Send").dblclick()
    text = playground.finished()
    assert (playground.stat("tokens"), len(playground.sent)) == (12, 1)

    for script in ("", "delete Navigator.prototype.clipboard"):  # as over plain HTTP
        page.evaluate("(window.board ??= navigator.clipboard).writeText('')")
        page.evaluate(script or "0")
        playground.answer.locator(".footer button").click()
        expect(playground.answer.locator(".footer button")).to_have_text("Copied")
        assert page.evaluate("board.readText()") == text


def test_an_example_never_loses_typed_text(playground):
    page = playground.page
    playground.replay(frame(1, "Paris"), DONE)
    page.get_by_label("Message").fill("my draft")
    playground.press("What is the capital of France?")
    playground.finished()
    assert playground.sent[0]["messages"][0]["content"].endswith("France?")
    expect(page.get_by_label("Message")).to_have_value("my draft")

    playground.open("Infill")
    playground.press("Fibonacci")
    expect(playground.panel.get_by_role("button", name="Undo")).to_be_hidden()
    page.get_by_label("Before the gap").fill("my code")
    for name in ("Count words", "Sum in JavaScript", "Undo"):
        playground.press(name)
    expect(page.get_by_label("Before the gap")).to_have_value("my code")


def test_controls_without_an_effect_are_disabled_with_the_reason(playground):
    page = playground.page

    def disabled():
        fields = page.locator("#controls :is(input, select):disabled")
        assert fields.count() == page.locator("#controls small").count()
        return set(fields.evaluate_all("fields => fields.map(field => field.name)"))

    never = {"steps", "remask_threshold"}
    assert disabled() == never | {"threshold", "reasoning_effort", "top_p", "seed"}
    playground.set(width=4, temperature=1, max_tokens=1)
    page.get_by_label("Strategy").select_option("threshold")
    assert disabled() == never | {"width"}
    expect(page.locator("label:has([name=width]) + small")).to_contain_text(
        "Only for self_speculation"
    )
    playground.say("Hi!")
    playground.finished()
    assert "width" not in playground.sent[0]


def test_a_long_infill_shows_its_middle(playground):
    code = "".join(f"x{n} = {n}\n" for n in range(120))
    chunk = {"choices": [{"text": "y = 1"}], "diffusion_meta": frame(1, "")["diffusion_meta"]}
    body = f"data: {json.dumps(chunk)}\n\ndata: {DONE}\n\n"
    playground.page.route("**/v1/fim/completions", lambda route: route.fulfill(body=body))
    playground.open("Infill")
    for label in ("Before the gap", "After the gap"):
        playground.page.get_by_label(label).fill(code)
    playground.press("Fill")
    playground.finished()
    for shown in (".canvas", ".footer"):
        expect(playground.answer.locator(shown)).to_be_in_viewport(ratio=0.9)


def test_a_message_that_is_too_long_by_itself_offers_no_new_chat(playground):
    playground.set(max_tokens=1)
    playground.say("Hi!")
    playground.finished()
    playground.say("word " * 9000)
    expect(playground.answer).to_contain_text("This message alone is too long.")
    expect(playground.answer.get_by_role("button")).to_have_count(0)


@pytest.mark.parametrize("error", [(400, "context_length_exceeded"), (413, "request_too_large")])
def test_a_chat_that_is_too_long_offers_a_new_one(playground, error):
    playground.replay(frame(1, "Hello"), DONE)
    playground.say("Hi!")
    playground.finished()
    refuse(playground.page, "chat/completions", *error)
    playground.say("And more")
    playground.press("Start a new chat")
    expect(playground.panel.locator(".question")).to_have_count(0)
    expect(playground.page.get_by_label("Message")).to_have_value("And more")


@pytest.mark.parametrize(("tab", "button"), [("JSON", "Generate"), ("Infill", "Fill")])
def test_errors_are_in_view_on_a_phone(visit, server, tab, button):
    playground = visit(server.gateway, **PHONE).loaded()
    refuse(playground.page, "fim/completions", 400, None)
    playground.open("JSON")
    playground.page.get_by_label("JSON Schema").fill("{")
    playground.open(tab)
    playground.press(button)
    expect(playground.answer.get_by_role("alert")).to_be_in_viewport(ratio=0.99)


def test_the_drawer_on_a_phone_minds_escape_tabs_and_focus(visit, server):
    playground = visit(server.gateway, **PHONE).loaded()
    page = playground.page
    opener, drawer = page.get_by_role("button", name="Controls"), page.locator("#controls")
    opener.click()
    expect(drawer).to_be_focused()
    page.keyboard.press("Shift+Tab")  # the page beneath is skipped
    expect(opener).to_be_focused()
    page.get_by_label("Max tokens").press("Escape")
    expect(drawer).to_be_hidden()
    expect(opener).to_be_focused()

    opener.click()
    playground.open("Infill")
    expect(drawer).to_be_hidden()
    expect(page.get_by_label("Before the gap")).to_be_editable()


def test_a_long_answer_is_followed_until_the_reader_scrolls_up(playground):
    playground.replay(frame(1, "line\n" * 80), DONE)
    playground.say("Hi!")
    copy = playground.answer.get_by_role("button", name="Copy")
    expect(copy).to_be_in_viewport()
    playground.panel.locator(".scroller").hover()
    playground.page.mouse.wheel(0, -600)
    expect(copy).not_to_be_in_viewport()
    playground.answer.evaluate("answer => answer.append('more')")
    playground.page.evaluate("new Promise(done => setTimeout(done, 100))")
    expect(copy).not_to_be_in_viewport()
