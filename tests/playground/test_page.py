"""The page around the answers: its key, theme, keyboard and layout."""

from playwright.sync_api import expect

from tests.servers import serving


def test_a_server_with_a_key_asks_for_it(visit, tmp_path, tiny_bundle):
    with serving(tmp_path, tiny_bundle.path, "--api-key", "k") as server:
        playground = visit(server.gateway)
        key, alert = playground.page.get_by_label("API key"), playground.page.get_by_role("alert")
        expect(alert).to_contain_text("needs an API key")
        expect(key).to_be_focused()
        for given, message in [("wrong", "key is wrong"), ("钥匙", "can't be sent")]:
            key.fill(given)
            key.press("Enter")
            expect(alert).to_contain_text(message)

        key.fill("k")
        key.press("Enter")
        playground.loaded().set(max_tokens=4)
        playground.say("Hi!")
        playground.finished()
        expect(alert).to_have_count(0)
        assert playground.stat("passes") >= 1


def test_the_theme_follows_the_system_until_it_is_toggled(visit, server):
    page = visit(server.gateway, color_scheme="dark").page
    body, toggle = page.locator("body"), page.get_by_role("button", name="Dark theme")
    white = "rgb(255, 255, 255)"
    expect(body).not_to_have_css("background-color", white)
    expect(toggle).to_have_attribute("aria-pressed", "true")

    toggle.click()
    page.reload()
    expect(body).to_have_css("background-color", white)


def test_the_keyboard_writes_lines_and_changes_tabs(playground):
    page, message = playground.page, playground.page.get_by_label("Message")
    message.fill("ni")
    message.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    message.press("Shift+Enter")
    expect(message).to_have_value("ni\n")
    assert playground.sent == []

    page.get_by_role("tab", name="Chat").press("ArrowLeft")
    expect(page.get_by_role("tab", name="JSON")).to_be_focused()
    page.reload()
    expect(page.get_by_label("Schema")).to_be_visible()


def test_it_fits_a_phone(visit, server):
    playground = visit(server.gateway, viewport={"width": 360, "height": 640}).loaded()
    page = playground.page
    for tab, button in [("Chat", "Send"), ("Infill", "Fill"), ("JSON", "Generate")]:
        playground.open(tab)
        expect(playground.panel.get_by_role("button", name=button)).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    expect(page.get_by_label("Strategy")).to_be_hidden()
    page.get_by_role("button", name="Controls").click()
    expect(page.get_by_label("Strategy")).to_be_in_viewport()


def test_it_works_behind_a_path_prefix(visit, server):
    def forward(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace("/behind/", "/")))

    playground = visit(f"{server.gateway}/behind", lambda page: page.route("**/behind/**", forward))
    playground.loaded().set(max_tokens=2)
    playground.say("Hi!")
    assert playground.finished()
