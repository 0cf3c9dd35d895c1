"""Records a running server's playground as a GIF, at the speed that it ran.

    remask serve
    python scripts/record_playground.py

It needs Playwright, Pillow and Chromium.
"""

import argparse
import base64
import io
import shutil
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from playwright.sync_api import Page, ViewportSize, sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
SIZE = ViewportSize(width=900, height=660)
QUESTION = "Write a Python function that checks if a number is prime."
SHORTEST_FRAME = 5  # in hundredths of a second, GIF's unit
PALETTE_SAMPLES = 12


class Frame(NamedTuple):
    seconds: float
    png: bytes

    def image(self) -> Image.Image:
        return Image.open(io.BytesIO(self.png)).convert("RGB")


def perform(page: Page) -> None:
    def run(button: str) -> None:
        panel = page.get_by_role("tabpanel")
        page.wait_for_timeout(800)
        panel.get_by_role("button", name=button, exact=True).click()
        page.mouse.move(0, 0)
        panel.locator(".answer[aria-busy=false]").wait_for(timeout=120_000)
        if errors := panel.get_by_role("alert").all_text_contents():
            raise SystemExit(errors[0])
        print(" ".join(panel.locator("dl").inner_text().split()))
        page.wait_for_timeout(1800)

    run(QUESTION)
    page.get_by_role("tab", name="Infill").click()
    run("Fill")
    page.get_by_role("tab", name="JSON").click()
    run("Generate")


def record(page: Page) -> list[Frame]:
    """A frame for each paint. The last repeats the one before it, to mark the end."""
    frames: list[Frame] = []
    devtools = page.context.new_cdp_session(page)

    def keep(event: dict[str, Any]) -> None:
        frames.append(Frame(event["metadata"]["timestamp"], base64.b64decode(event["data"])))
        devtools.send("Page.screencastFrameAck", {"sessionId": event["sessionId"]})

    devtools.on("Page.screencastFrame", keep)
    devtools.send("Page.startScreencast", {"format": "png"})
    perform(page)
    devtools.send("Page.stopScreencast")
    return [*sorted(frames), Frame(time.time(), max(frames).png)]


def write_gif(frames: list[Frame], path: Path) -> None:
    # Of the paints within one slot, the last is kept.
    slots = {int(100 * frame.seconds) // SHORTEST_FRAME: frame for frame in frames}
    starts, images = list(slots), [frame.image() for frame in slots.values()]
    durations = [10 * SHORTEST_FRAME * (b - a) for a, b in pairwise(starts)]
    palette = shared_palette(images)
    first, *rest = (i.quantize(palette=palette, dither=Image.Dither.NONE) for i in images[:-1])
    first.save(path, save_all=True, append_images=rest, duration=durations, loop=0, optimize=True)


def shared_palette(images: list[Image.Image]) -> Image.Image:
    """With one palette, a frame need hold only the pixels that changed."""
    samples = images[:: max(1, len(images) // PALETTE_SAMPLES)]
    width, height = samples[0].size
    sheet = Image.new("RGB", (width, height * len(samples)))
    for index, sample in enumerate(samples):
        sheet.paste(sample, (0, height * index))
    return sheet.quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Record the playground as a GIF.")
    parser.add_argument("--url", default="http://127.0.0.1:8080/")
    parser.add_argument("--out", type=Path, default=Path("docs/playground.gif"))
    arguments = parser.parse_args()
    chromium = next(filter(None, map(shutil.which, BROWSERS)), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-lcd-text"])
        # Painting the fades would take processor time from the model, and swell the file.
        page = browser.new_page(viewport=SIZE, color_scheme="dark", reduced_motion="reduce")
        page.goto(arguments.url)
        page.locator("[name=model] option").first.wait_for(state="attached")
        frames = record(page)
    write_gif(frames, arguments.out)
    print(f"{arguments.out}: {arguments.out.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
