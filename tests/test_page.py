"""index.html, opened from disk in Chromium."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import sample
from x2hdr_lib.cli.sample_outputs import Folder
from x2hdr_lib.pictures import page, photo
from x2hdr_lib.pictures.export import Export
from x2hdr_lib.pictures.result import Result

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
GREY, LAMP = (8, 8), (48, 16)  # (x, y) in the 64x32 picture below


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens out/index.html. The test fails if a script does, or if anything is asked for from outside that folder."""
    tab, errors, urls = browser.new_page(), [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: urls.append(request.url))
    tab.set_default_timeout(20_000)

    def visit():
        tab.goto(Path("out/index.html").resolve().as_uri())
        tab.get_by_text("Brightest").wait_for()
        return tab

    visit.urls = urls
    yield visit
    tab.close()
    assert not errors and all(url.startswith(("data:", Path("out").resolve().as_uri())) for url in urls)


def add(name, lamp=8.0, prompt="", source="a.png", formats="exr,jpg"):
    """A run of its own, whose result is a grey photo with a white square that became a lamp."""
    image = Image.new("L", (64, 32), 118)
    image.paste(255, (40, 8, 56, 24))
    image.save("a.png")
    capture = photo.read(Path("a.png"))
    linear = capture.linear.clone()
    linear[:, 8:24, 40:56] = lamp
    linear[:, 0, 0] = torch.tensor([-0.25, 3e-5, 0.5])
    result = Result(
        linear, {"model": "pixel", "prompt": prompt, "seed": "1"}, capture if source else None, bool(source)
    )
    folder = Folder(Path("out"), formats)
    folder.write(Export(result), Path(name), str(lamp), source)
    return folder.write_page()


def pixel(tab, canvas, place):
    return tab.evaluate("([c, p]) => [...$(c).getContext('2d').getImageData(...p, 1, 1).data]", [canvas, list(place)])[
        :3
    ]


def point(tab, place):
    box = tab.locator("#frame").bounding_box()
    tab.mouse.move(box["x"] + (place[0] + 0.5) / 64 * box["width"], box["y"] + (place[1] + 0.5) / 32 * box["height"])
    return tab.inner_text("#value")


def test_the_views_show_the_true_values(visit):
    add("a")
    tab = visit()
    assert "8 × white, was 1" in point(tab, LAMP) and "0.18" in point(tab, GREY)
    values = [float(value) for value in re.findall(r"[RGB] (\S+)", point(tab, (0, 0)))]
    assert values == pytest.approx([-0.25, 3e-5, 0.5], rel=0.005)

    tab.fill("#exposure", "0")
    assert pixel(tab, "after", GREY) == pixel(tab, "before", GREY) == [118] * 3
    tab.fill("#exposure", "-4")
    assert (pixel(tab, "after", LAMP), pixel(tab, "before", LAMP)) == ([188] * 3, [71] * 3)  # 1/2 and 1/16 as sRGB

    for place, wanted in (((60, 0), 71), ((20, 0), 188)):  # what the screen shows of the lamp, on each side of the wipe
        point(tab, place)
        tab.mouse.down()
        tab.mouse.up()
        tab.locator("#frame").screenshot(path="seen.png")
        seen = Image.open("seen.png").convert("L")
        assert seen.getpixel((seen.width * 3 // 4, seen.height // 2)) == wanted

    tab.get_by_text("What was invented").click()
    assert pixel(tab, "after", LAMP) == pytest.approx([248, 140, 100], abs=1)  # the colour of 3 stops
    assert len(set(pixel(tab, "after", GREY))) == 1

    tab.get_by_text("HDR JPEG").click()
    tab.wait_for_function("$('jpeg').naturalWidth === 64")
    assert tab.is_visible("#jpeg") and not tab.is_visible("#after") and visit.urls[-1].endswith("/a.jpg")


def test_every_run_is_listed_and_the_keyboard_reaches_all_on_a_phone(visit):
    add("gone")
    add("trip/c", lamp=2.0, formats="exr")
    add("b", lamp=4.0, prompt="a very long prompt " * 40, source="")
    for path in Path("out").glob("gone.*"):
        path.unlink()
    add("a")
    tab = visit()
    tab.set_viewport_size({"width": 360, "height": 640})
    assert tab.locator("nav button").count() == 3
    for key, text in (("ArrowRight", "Brightest: 4\n"), ("ArrowRight", "Brightest: 2 ")):
        tab.keyboard.press(key)
        tab.wait_for_function("text => $('value').textContent.startsWith(text)", arg=text)
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        assert tab.locator("#frame").bounding_box()["width"] > 300
    assert tab.get_by_text("HDR JPEG").is_disabled()
    for key in ("ArrowDown", ",", "2"):
        tab.keyboard.press(key)
    assert (tab.inner_text("#ev"), tab.input_value("#wipe")) == ("−1.5 EV", "45")
    assert tab.get_by_text("What was invented").get_attribute("aria-pressed") == "true"


def test_names_and_prompts_are_text(visit):
    name, prompt = "50% #1 & é 夜's.b", '</script><!--<img src=x onerror=alert(1)> {{listing}} \\ "é"'
    add(f"a#b/{name}", prompt=prompt, source=name)
    tab = visit()
    assert tab.text_content("h1") == f"{name}: {prompt}" and tab.inner_text("nav button") == f"a#b/{name}"
    tab.get_by_text("HDR JPEG").click()
    tab.wait_for_function("$('jpeg').naturalWidth === 64")


def test_of_500_results_only_the_chosen_one_is_loaded(visit):
    add("000")
    for n in range(1, 499):
        Path(f"out/{n:03}.exr").touch()
        page.record_path(Path(f"out/{n:03}")).write_text(json.dumps(page.read_record(Path("out/000"))))
    add("499", lamp=2.0)
    tab = visit()
    assert tab.locator("nav button").count() == 500 and "Brightest: 2 " in tab.inner_text("#value")
    assert [url.rpartition("/")[2] for url in visit.urls if url.startswith("file:")] == ["index.html", "499.js"]
    tab.keyboard.press("ArrowLeft")
    tab.get_by_text("missing or damaged").wait_for()


@pytest.mark.parametrize(
    "edit", [lambda ours: b"<h1>My gallery</h1>", lambda ours: ours.replace(b"results", b"mine", 1)]
)
def test_a_page_of_the_users_is_kept(edit, capsys):
    theirs = edit(add("a").read_bytes())
    Path("out/index.html").write_bytes(theirs)
    assert sample.main(["--ldr", "a.png", "--model", "none"]) == 0 and "index_2.html" in capsys.readouterr().out
    assert add("b") == Path("out/index_2.html") and Path("out/index.html").read_bytes() == theirs
