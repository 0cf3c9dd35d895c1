"""The goldens with images, and pictures that tests make."""

import copy
import io
import json

import numpy as np
from PIL import Image

from remask_client import image_part
from tests.goldens import ROOT

QWEN, SMOLVLM = ROOT / "images" / "qwen3.5-vision", ROOT / "images" / "smolvlm"


def golden_of(folder):
    return json.loads((folder / "golden.json").read_text())


def request_of(folder, case):
    """A case names its images by their files."""
    messages = copy.deepcopy(case["messages"])
    for part in (part for message in messages for part in message["content"]):
        if given := part.get("image_url"):
            part |= image_part(folder / given["url"], given.get("detail", "auto"))
    return {"messages": messages, "max_tokens": case["max_tokens"]}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def asking(*contents):
    """A chat of one message. Bytes are an image, and so is a dict."""
    parts = (image_part(each) if isinstance(each, bytes) else each for each in contents)
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts]
    return [{"role": "user", "content": content}]
