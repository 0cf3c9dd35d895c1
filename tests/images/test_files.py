"""Image files as people save them, their sizes for each model, and where they may come from."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma
from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

from remask.config import EngineConfig, SettingError
from remask.images import sources
from remask.images.pictures import Picture
from remask.models.vision import GemmaVision, QwenVision, SmolVlmVision
from remask_client import InvalidRequest
from tests.images.common import noise, saved

QWEN = QwenVision(placeholder=0, side=8, least_area=64, most_area=2**24, rope_sections=[])
BLOCKS = noise(4, 2).resize((64, 32), Image.Resampling.NEAREST)
GREY = BLOCKS.convert("L")


def pixels_of(data):
    (tile,) = Picture.read("it", data, QWEN, False).tiles(QWEN)
    return tile


def turned(orientation, back, kind):
    (exif := Image.Exif())[0x0112] = orientation
    return saved(BLOCKS.transpose(back), kind, exif=exif, quality=100, subsampling=0, lossless=True)


def with_exif_last(png):
    start = png.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(png[start : start + 4])
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (turned(6, Image.Transpose.ROTATE_90, "JPEG"), BLOCKS),
        (turned(8, Image.Transpose.ROTATE_270, "WEBP"), BLOCKS),
        (turned(2, Image.Transpose.FLIP_LEFT_RIGHT, "PNG"), BLOCKS),
        (with_exif_last(turned(6, Image.Transpose.ROTATE_90, "PNG")), BLOCKS),
        (saved(BLOCKS.convert("CMYK"), "JPEG", quality=100), BLOCKS),
        (saved(BLOCKS.quantize(8)), BLOCKS),
        (saved(BLOCKS, "GIF", save_all=True, append_images=[noise(64, 32)]), BLOCKS),
        (saved(GREY), GREY),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (saved(Image.new("RGBA", (64, 32), (9, 9, 9, 0))), Image.new("L", (64, 32), 255)),
        (saved(Image.new("LA", (64, 32), (0, 128))), Image.new("L", (64, 32), 127)),
        (saved(Image.new("P", (64, 32)), transparency=0), Image.new("L", (64, 32), 255)),
    ],
    ids=range(12),
)
def test_each_kind_of_file_gives_the_picture_that_a_viewer_shows(data, expected):
    np.testing.assert_allclose(
        pixels_of(data).astype(int), np.asarray(expected.convert("RGB")), atol=3
    )


@pytest.mark.parametrize("side", [10_000, 20_000])
@pytest.mark.filterwarnings("ignore:Image size")
def test_too_many_pixels_are_refused_from_the_header(monkeypatch, side):
    data = saved(Image.new("1", (side, side)), compress_level=1)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(InvalidRequest, match=r"pixels.*67,108,864|67,108,864 pixels"):
        Picture.read("it", data, QWEN, False)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_cut_file_or_another_format_is_refused(kind):
    data = saved(noise(64, 64), kind)
    for each in (b"", data[:20], data[: len(data) // 2], *[data] * (kind in ("BMP", "TIFF"))):
        with pytest.raises(InvalidRequest, match="is damaged"):
            pixels_of(each)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, 5000), st.integers(1, 5000))
def test_sizes_equal_those_of_transformers(width, height):
    ours = GemmaVision(placeholder=0, side=48, most_tokens=280, pad_id=0, two_way_layers="none")
    expected = gemma.get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
    assert ours.tiling(width, height, False).tile == expected[::-1]

    ours = SmolVlmVision(placeholder=0, side=64, tile=512, longest_side=2048, splits=True)
    rows, columns = idefics._resize_output_size_rescale_to_max_len(height, width, max_len=2048)
    tiling = ours.tiling(width, height, False)
    assert tiling.sizes[0] == (columns, rows)
    assert tiling.grid == (-(-rows // 512), -(-columns // 512))

    if max(width, height) <= 200 * min(width, height):
        ours = QwenVision(
            placeholder=0, side=32, least_area=2**16, most_area=2**24, rope_sections=[]
        )
        expected = qwen.smart_resize(height, width, 32, 2**16, 2560 * 32**2)
        assert ours.tiling(width, height, False).tile == expected[::-1]


def test_base64_as_programs_write_it():
    data = saved(noise(9, 9))
    text = base64.b64encode(data).decode()
    wrapped, safe = base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode()
    for each in (text, wrapped, safe.rstrip("="), text.replace("+", "%2B")):
        assert sources.read_url(f"DATA:image/jpg;charset=utf-8;Base64,{each}", ()) == data
    for url, cause in [
        (f"data:image/png,{text}", "must be in base64"),
        ("data:;base64,é", "not valid base64"),
        (f"data:;base64,{'A' * 30_000_000}", "more than 20 MB"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            sources.read_url(url, ())


@pytest.fixture
def host():
    """Its address, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/moved": 302, "/gone": 404}.get(self.path, 200))
            self.send_header("Location", "/picture")
            self.end_headers()
            self.wfile.write(b"secret" * (1000 if self.path == "/large" else 1))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_only_a_listed_host_is_asked(host, tmp_path, monkeypatch):
    address, asked = host
    (file := tmp_path / "picture.png").write_bytes(saved(BLOCKS))
    monkeypatch.setattr(sources, "MOST_BYTES", 100)
    for url, hosts, cause in [
        (f"http://{address}/picture", [], "--allowed-media-domains"),
        (f"http://{address}/picture", ["0.0.1", "127.0.0"], "--allowed-media-domains"),
        (f"http://listed@{address}/picture", ["listed", "127.0.0.1"], "no credentials"),
        (file.as_uri(), [""], "must be a data URL"),
        (str(file), [""], "must be a data URL"),
        (f"http://{address}/moved", ["127.0.0.1"], "answered 302$"),
        (f"http://{address}/gone", ["127.0.0.1"], "answered 404$"),
        (f"http://{address}/large", ["127.0.0.1"], "has more than"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            sources.read_url(url, hosts)
    assert asked == ["/moved", "/gone", "/large"]
    assert sources.read_url(f"HTTP://{address}/picture", ["127.0.0.1"]) == b"secret"


def test_the_list_takes_only_hosts(monkeypatch):
    monkeypatch.setenv("REMASK_ALLOWED_MEDIA_DOMAINS", "a.example, b.example ::1")
    assert EngineConfig.from_environment().allowed_media_domains == [
        "a.example",
        "b.example",
        "::1",
    ]
    for wrong in ("a.example", ["https://a.example"], ["a.example:80"], ["*"]):
        with pytest.raises(SettingError, match="a list of host names"):
            EngineConfig(allowed_media_domains=wrong)
