"""The three tabs, with the default model behind them."""

import json

import jsonschema
import pytest
from playwright.sync_api import expect

from tests.servers import wait_until

# A mask may be gone before a test could look, so the page keeps what it showed.
WATCH = """() => {
  window.seen = [];
  new MutationObserver(() => seen.push({
    masks: document.querySelectorAll(".mask").length,
    tokens: document.querySelector("[data-stat=tokens]").textContent,
  })).observe(document.querySelector("main"), {childList: true, subtree: true});
}"""


def test_masks_turn_into_numbered_text(playground):
    page = playground.page
    page.evaluate(WATCH)
    playground.set(max_tokens=24, width=8)
    playground.press("Write binary search in Python.")

    assert "def binary_search(" in playground.finished()
    seen = page.evaluate("seen")
    assert any(each["masks"] and 0 < int(each["tokens"]) < 24 for each in seen)
    expect(page.locator(".mask, .guess")).to_have_count(0)
    expect(playground.answer).to_contain_text("Cut off at the token limit.")

    numbers, passes = [number for _, number in playground.runs()], playground.stat("passes")
    assert numbers == sorted(numbers)
    assert 1 <= numbers[0] < numbers[-1] <= passes < playground.stat("tokens") == 24
    assert playground.stat("yield") == pytest.approx(24 / passes, abs=0.006)
    assert playground.stat("speed") > 0
    bars = page.locator(".bar").evaluate_all("bars => bars.map(bar => bar.title)")
    assert sum(int(title.split()[3]) for title in bars) == 24

    label = "ink => getComputedStyle(ink, '::before').content"
    assert page.locator(".ink").first.evaluate(label).startswith(f'"{numbers[0]}"')
    playground.panel.get_by_label("Pass numbers").uncheck()
    assert page.locator(".ink").first.evaluate(label) == "none"


def test_a_chat_has_a_history_until_a_new_one_begins(playground):
    playground.set(max_tokens=4)
    playground.say("Hi!")
    first = playground.finished()
    playground.say("Go on.")
    playground.finished()
    playground.press("New chat")
    playground.say("Again.")
    playground.finished()

    said = [[message["content"] for message in body["messages"]] for body in playground.sent]
    assert said == [["Hi!"], ["Hi!", first, "Go on."], ["Again."]]
    expect(playground.panel.locator(".question")).to_have_count(1)


def test_only_the_controls_that_are_set_are_sent(playground):
    playground.page.get_by_label("Strategy").select_option("autoregressive")
    playground.set(max_tokens=3, temperature="", seed=0, top_p=0.5)
    playground.say("Tell me a story.")
    playground.finished()

    (body,) = playground.sent
    usual = ("model", "messages", "stream", "stream_options", "diffusing")
    own = {name: value for name, value in body.items() if name not in usual}
    assert own == {"strategy": "autoregressive", "max_tokens": 3, "seed": 0, "top_p": 0.5}
    assert playground.stat("yield") == 1


def test_an_infill_stands_between_its_prefix_and_suffix(playground):
    playground.open("Infill")
    playground.press("Sum in JavaScript")
    playground.page.keyboard.press("Control+Enter")

    middle, (body,) = playground.finished(), playground.sent
    assert "total +=" in middle
    whole = playground.answer.locator(".page").text_content()
    assert whole == body["prompt"] + middle + body["suffix"]


def test_json_follows_its_schema(playground):
    playground.open("JSON")
    playground.press("Generate")

    person = json.loads(playground.finished())
    jsonschema.validate(person, json.loads(playground.page.get_by_label("Schema").input_value()))
    assert person["age"] == 34


def test_markup_chinese_and_emoji_from_the_model_stay_text(playground):
    text = "<img src=x><b>你好</b>🌍👩‍🚀&amp;"
    playground.open("JSON")
    playground.page.get_by_label("Schema").fill(json.dumps({"const": text}))
    playground.press("Generate")

    assert json.loads(playground.finished()) == text
    expect(playground.panel.locator("img, b")).to_have_count(0)


def test_markup_in_prompts_stays_text(playground):
    text = "<b>你好</b><img src=x> 🎉"
    playground.set(max_tokens=2)
    playground.say(text)
    playground.finished()
    expect(playground.panel.locator(".question")).to_have_text(text)

    playground.open("Infill")
    playground.page.get_by_label("Before the gap").fill(text)
    playground.press("Fill")
    playground.finished()
    expect(playground.answer).to_contain_text(text)
    expect(playground.page.locator("main img, main b")).to_have_count(0)


@pytest.mark.parametrize("by_key", [False, True])
def test_stopping_keeps_what_was_accepted_and_ends_the_work(playground, server, by_key):
    playground.set(max_tokens=1900)
    playground.open("JSON")
    endless = {"type": "array", "items": {"type": "integer"}, "minItems": 900}
    playground.page.get_by_label("Schema").fill(json.dumps(endless))
    playground.press("Generate")
    expect(playground.answer.locator(".settled").first).to_be_attached()
    if by_key:
        playground.page.keyboard.press("Escape")
    else:
        playground.press("Stop")

    assert playground.finished().startswith("[")
    expect(playground.answer.locator(".note")).to_have_text("Stopped.")
    expect(playground.page.locator(".mask, .guess, .answer .error")).to_have_count(0)
    expect(playground.panel.get_by_role("button", name="Generate")).to_be_focused()
    wait_until(lambda: not server.in_flight())


def test_a_refused_message_is_explained_and_can_be_sent_again(playground):
    long = "word " * 9000
    playground.say(long)

    expect(playground.answer.get_by_role("alert")).to_contain_text("8192")
    expect(playground.page.get_by_label("Message")).to_have_value(long)
    playground.set(max_tokens=1)
    playground.say("Hi!")
    playground.finished()
    assert playground.sent[-1]["messages"] == [{"role": "user", "content": "Hi!"}]


def test_a_broken_schema_or_control_is_not_sent(playground):
    playground.open("JSON")
    playground.page.get_by_label("Schema").fill("{")
    playground.press("Generate")
    expect(playground.answer.get_by_role("alert")).to_contain_text("not valid JSON")

    playground.open("Infill")
    playground.set(temperature=1, top_p=7)
    playground.press("Fill")
    expect(playground.page.get_by_label("Top p")).to_be_focused()
    assert playground.sent == []
