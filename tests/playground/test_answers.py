"""Markdown, images, several models, and servers that refuse or hang."""

import base64

import pytest
from playwright.sync_api import expect

from remask.decoding.strategies import STRATEGIES
from tests.images.common import QWEN, golden_of
from tests.playground.test_streams import DONE, frame
from tests.playground.test_usability import PHONE, refuse
from tests.servers import serving

MARKDOWN = """# Title
Some **bold** <b onclick=x>tags</b> ![p](http://host.invalid/p.png) [j](javascript:alert(1))

| a |
|--:|
| 1 |

```python
if a < b:
    print("<i>")
```"""
PASTE = """(box, data) => {
  const clipboardData = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (each) => each.charCodeAt(0));
  clipboardData.items.add(new File([bytes], "image.png", { type: "image/png" }));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
}"""

READS_IMAGES = {"input_modalities": ["text", "image"]}
WAITING = "answer => getComputedStyle(answer, '::after').content"


def choose(playground, *files):
    playground.page.locator("[type=file]").set_input_files(files)
    return playground.panel.locator(".attachments img")


def test_markdown_is_rendered_and_its_html_stays_text(visit, server):
    playground = visit(server.gateway, permissions=["clipboard-read", "clipboard-write"]).loaded()
    playground.replay(frame(1, MARKDOWN), DONE)
    playground.say("Hi!")
    shown = playground.answer.locator(".markdown")
    expect(shown.locator("strong")).to_have_text("bold")
    expect(shown).to_contain_text("<b onclick=x>tags</b>")
    expect(shown.locator("b, i, img, [href^=javascript]")).to_have_count(0)
    expect(shown.locator("td")).to_have_css("text-align", "right")
    playground.press("Copy code")
    expect(shown.get_by_role("button")).to_have_text("Copied")
    assert (
        playground.page.evaluate("navigator.clipboard.readText()")
        == 'if a < b:\n    print("<i>")\n'
    )

    expect(playground.answer.locator(".canvas")).to_be_hidden()
    playground.answer.get_by_label("Show passes").check()
    expect(playground.answer.locator(".canvas")).to_be_visible()
    expect(shown).to_be_hidden()


def test_pass_numbers_move_no_text(playground):
    playground.replay(
        frame(101, "0"), frame(102, "0."), frame(103, "0.5"), frame(104, "0.5 kg"), DONE
    )
    playground.say("Hi!")
    playground.answer.get_by_label("Show passes").check()
    canvas = playground.answer.locator(".canvas")
    assert canvas.locator("[data-label]").all_text_contents() == [" kg"]
    width = canvas.bounding_box()["width"]
    canvas.evaluate("canvas => (canvas.textContent = canvas.textContent)")
    assert canvas.bounding_box()["width"] == pytest.approx(width, abs=0.5)


def test_an_attached_or_pasted_image_is_answered_and_kept(visit, tmp_path):
    case = golden_of(QWEN)["cases"][0]
    question = case["messages"][0]["content"][1]["text"]
    with serving(tmp_path, QWEN, "--no-drafter") as server:
        playground = visit(server.gateway).loaded()
        page, attached = playground.page, playground.panel.locator(".attachments img")
        playground.set(max_tokens=24)
        with page.expect_file_chooser() as chooser:
            playground.press("Attach an image")
        chooser.value.set_files([QWEN / "twin.png", QWEN / "config.json"])
        expect(page.get_by_role("alert")).to_contain_text("config.json is not a PNG")
        playground.press("Remove the image")
        data = base64.b64encode((QWEN / "first.png").read_bytes()).decode()
        page.get_by_label("Message").evaluate(PASTE, data)
        expect(attached).to_have_count(1)
        page.reload()
        playground.loaded().say(question)
        assert playground.finished() == case["output_text"]
        expect(attached).to_have_count(0)

        page.reload()
        expect(playground.panel.locator(".question img")).to_have_js_property("naturalWidth", 56)
        playground.loaded().say("more")
        expect(playground.panel.locator(".answer[aria-busy=false]")).to_have_count(2)
        assert playground.sent[1]["messages"][0] == playground.sent[0]["messages"][0]


def test_an_image_is_pasted_wherever_the_focus_is_in_the_chat(playground):
    page, message = playground.describe(READS_IMAGES).page, playground.page.get_by_label("Message")
    data = base64.b64encode((QWEN / "first.png").read_bytes()).decode()
    for tab in ("JSON", "Chat"):
        playground.open(tab)
        page.locator("body").evaluate(PASTE, data)
    expect(page.locator(".attachments img")).to_have_count(1)
    expect(page.locator(".attachments img")).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(message).to_be_focused()
    playground.press("Remove the image")
    expect(message).to_be_focused()


def test_many_images_and_a_damaged_one_leave_a_phone_usable(visit, server, tmp_path):
    playground = visit(server.gateway, **PHONE).describe(READS_IMAGES)
    (tmp_path / "bad.png").write_text("hello")
    attached = choose(playground, *[QWEN / "first.png"] * 24, tmp_path / "bad.png")
    alert = playground.page.get_by_role("alert")
    expect(alert).to_contain_text("bad.png is damaged")
    expect(attached).to_have_count(24)
    for shown in (alert, playground.panel.get_by_role("button", name="Send")):
        expect(shown).to_be_in_viewport(ratio=0.99)


def test_reading_an_image_is_not_taken_for_a_hung_server(visit, server):
    playground = visit(server.gateway, lambda page: page.clock.install()).describe(READS_IMAGES)
    page, notice = playground.page, playground.answer.get_by_role("status")
    page.route("**/v1/chat/completions", lambda route: None)
    expect(choose(playground, QWEN / "first.png")).to_have_count(1)
    playground.say("Hi!")
    page.clock.fast_forward(20_000)
    assert "Reading the image" in playground.answer.evaluate(WAITING)
    expect(notice).to_have_count(0)
    page.clock.fast_forward(60_000)
    expect(notice).to_contain_text("may have hung")


def test_a_model_that_is_thinking_is_not_said_to_wait(playground):
    playground.replay(frame(1, "", reasoning_content="So"), DONE)
    playground.say("Hi!")
    playground.finished()
    playground.answer.evaluate("answer => (answer.ariaBusy = true)")  # as before the stream ended
    assert playground.answer.evaluate(WAITING) == "none"


def test_an_example_keeps_the_focus_in_the_chat_and_a_new_chat_stops_its_answer(playground):
    playground.page.route("**/v1/chat/completions", lambda route: None)
    playground.press("What is the capital of France?")
    expect(playground.page.get_by_label("Conversation")).to_be_focused()
    playground.press("New chat")
    playground.press("Undo new chat")
    expect(playground.answer).to_contain_text("Stopped, because the chat")


def test_each_model_brings_its_own_controls(playground):
    page, reasoning = playground.page, playground.page.get_by_label("Reasoning")
    thinker = {"id": "b/thinker", "supported_features": ["reasoning"], "unused_options": {}}
    thinker |= {"strategies": ["autoregressive"], "input_modalities": ["text", "image"]}
    playground.describe({}, thinker).replay(frame(1, "Yes", reasoning_content="So"), DONE)
    attach = page.get_by_role("button", name="Attach an image")
    expect(attach).to_be_disabled()
    page.get_by_label("Message").evaluate(PASTE, "AAAA")
    expect(page.get_by_role("alert")).to_have_text("This model reads text only.")
    page.get_by_label("Strategy").select_option("threshold")
    expect(reasoning).to_be_enabled()
    playground.set(threshold=0.5)
    expect(reasoning).to_be_disabled()

    page.locator("[name=model]").select_option("b/thinker")
    expect(attach).to_be_enabled()
    reasoning.select_option("high")
    page.reload()
    playground.loaded().say("Hi!")
    assert playground.finished() == "Yes"
    expect(playground.answer.locator(".reasoning p")).to_have_text("So")
    sent = [playground.sent[0][key] for key in ("model", "strategy", "reasoning_effort")]
    assert sent == ["b/thinker", "autoregressive", "high"]
    playground.open("Infill")
    expect(reasoning).to_be_disabled()


def test_each_strategy_is_described_and_the_models_own_give_an_answer(playground):
    strategy = playground.page.get_by_label("Strategy")
    playground.set(max_tokens=6)
    names = strategy.locator("option").all_text_contents()
    for count, name in enumerate(names, 1):
        strategy.select_option(name)
        playground.say("What is the capital of France?")
        expect(playground.panel.locator(".answer[aria-busy=false]")).to_have_count(count)
        assert playground.finished()
    assert [body["strategy"] for body in playground.sent] == names

    playground.describe({"strategies": list(STRATEGIES)})
    for name in STRATEGIES:
        strategy.select_option(name)
        expect(playground.page.locator("#about")).not_to_be_empty()


@pytest.mark.parametrize(("status", "words"), [(429, "too many requests"), (504, "took too long")])
def test_a_busy_or_late_server_is_explained_and_the_message_stays(playground, status, words):
    page = playground.page
    page.route("**/v1/chat/completions", lambda route: route.fulfill(status=status, body="<html>"))
    for expected in (words, "the server's own words"):
        playground.say("Hi!")
        expect(playground.answer.get_by_role("alert")).to_contain_text(expected)
        expect(page.get_by_label("Message")).to_have_value("Hi!")
        refuse(page, "chat/completions", status, None, "the server's own words")


def test_a_hung_server_is_noticed(visit, server):
    def hang(page):
        page.clock.install()
        page.route("**/v1/**", lambda route: None)

    playground = visit(server.gateway, hang)
    playground.say("Hi!")
    playground.page.clock.fast_forward(11_000)
    expect(playground.page.locator("#trouble")).to_contain_text("doesn't answer")
    expect(playground.answer.get_by_role("status")).to_contain_text("may have hung")
    playground.press("Stop")
    expect(playground.answer.get_by_role("status")).to_have_count(0)


@pytest.mark.parametrize("schema", ["null", "[]", "3"])
def test_a_schema_that_is_no_object_is_not_sent(playground, schema):
    playground.open("JSON")
    playground.page.get_by_label("JSON Schema").fill(schema)
    playground.press("Generate")
    expect(playground.answer.get_by_role("alert")).to_contain_text("must be a JSON object")
    assert playground.sent == []
