"""Uses the playground as a person would."""

import json

from playwright.sync_api import expect

# The browser logs a refused request by itself, whatever the page does about it.
_REFUSAL = "Failed to load resource"


class Playground:
    def __init__(self, page, url):
        self.page, self.url, self.problems, self.requests = page, url, [], []
        self.panel = page.get_by_role("tabpanel")
        self.answer = self.panel.locator(".answer").last
        page.on("console", self._log)
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.on("request", lambda request: self.requests.append(request))
        page.goto(url)

    @property
    def sent(self):
        return [each.post_data_json for each in self.requests if each.url.endswith("/completions")]

    def loaded(self):
        expect(self.page.locator("[name=model] option").first).to_be_attached()
        return self

    def set(self, **controls):
        for name, value in controls.items():
            self.page.locator(f"#controls [name={name}]").fill(str(value))

    def open(self, tab):
        self.page.get_by_role("tab", name=tab).click()

    def press(self, button):
        self.panel.get_by_role("button", name=button, exact=True).click()

    def say(self, text):
        self.page.get_by_label("Message").fill(text)
        self.page.keyboard.press("Enter")

    def finished(self):
        """The answer's text, once it has ended."""
        expect(self.answer).to_have_attribute("aria-busy", "false")
        return self.answer.locator(".canvas").text_content()

    def runs(self):
        script = "spans => spans.map(span => [span.textContent, Number(span.dataset.pass)])"
        return list(map(tuple, self.answer.locator(".settled").evaluate_all(script)))

    def stat(self, name):
        return float(self.panel.locator(f"[data-stat={name}]").text_content())

    def replay(self, *events):
        """Answers chats with these events, for streams that the default model doesn't make."""
        lines = (e if isinstance(e, str) else json.dumps(e, ensure_ascii=False) for e in events)
        body = "".join(f"data: {line}\n\n" for line in lines)
        self.page.route(
            "**/v1/chat/completions",
            lambda route: route.fulfill(body=body, content_type="text/event-stream"),
        )

    def describe(self, *changes):
        """Reloads, with a model for each of these changes to the real one's entry."""

        def answer(route):
            (real,) = route.fetch().json()["data"]
            route.fulfill(json={"data": [real | each for each in changes]})

        self.page.route("**/v1/models", answer)
        self.page.reload()
        return self.loaded()

    def _log(self, message):
        is_refusal = (
            message.text.startswith(_REFUSAL) and "/playground/" not in message.location["url"]
        )
        if message.type == "error" and not is_refusal:
            self.problems.append(message.text)
