"""Folders, reruns and runs at the same time: nothing is lost, made twice or passed over in silence."""

import gc
import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import save_dng
from PIL import Image

import sample
import x2hdr
from x2hdr_assets import ASSETS
from x2hdr_lib.cli import sample_outputs
from x2hdr_lib.models import prompts
from x2hdr_lib.pictures import export, files, hdr_io, page, photo, xmp
from x2hdr_lib.pictures.result import Result
from x2hdr_lib.restore.model import Model

ROOT = Path(sample.__file__).parent


def save(name, level=100):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (16, 12), level).save(name)


def convert(*arguments):
    return sample.main(["--model", "none", "--ldr", *arguments])


def listing(folder="out", pattern="*"):
    paths = (path.relative_to(folder) for path in Path(folder).rglob(pattern) if path.is_file())
    return sorted(path.as_posix() for path in paths if page.RECORDS not in path.parts)


def contents(folder="out"):
    return {name: Path(folder, name).read_bytes() for name in listing(folder)}


def python(code, **streams):
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}, **streams)


@pytest.fixture
def before_model(monkeypatch):
    """Has a function called with each source that --model none is about to run on."""
    run = Model.run

    def install(hook):
        monkeypatch.setattr(Model, "run", lambda self, source, *rest: (hook(source), run(self, source, *rest))[1])

    return install


@pytest.fixture
def ran(before_model):
    names = []
    before_model(lambda source: names.append(source.path.name))
    return names


def test_subfolders_are_mirrored_and_the_rest_is_counted_in_one_line(capsys):
    for name in ("in/a.png", "in/trip/a.png", "in/trip/day.1/b.c.JPG", "in/.cache/c.png"):
        save(name)
    for name in ("a.xmp", "trip/a.XMP", "film.mov", "b.cr2", "notes"):
        Path("in", name).touch()
    Path("in/trip/loop").symlink_to(Path("in").resolve())
    assert convert("in", "in/a.png", "in/trip", "--formats", "exr") == 0
    assert listing() == ["a.exr", "index.html", "trip/a.exr", "trip/day.1/b.c.exr"]
    kinds = "2 .xmp (read only as sidecars), 1 hidden, 1 .cr2 (for --raw), 1 .mov, 1 without a suffix"
    assert capsys.readouterr().err == f"passed over: {kinds}\n"


@pytest.mark.parametrize("out", ["in", "in/results"])
@pytest.mark.parametrize("task", ["ldr", "raw"])
def test_our_own_outputs_are_never_inputs(task, out, capsys):
    source = save_dng("in/a.dng", torch.rand(3, 32, 48)) if task == "raw" else save("in/a.jpg") or "in/a.jpg"
    command = ["--model", "none", f"--{task}"]
    assert sample.main([*command, str(source), "--out", "in/single.tif"]) == 0
    again = [*command, "in", "--out", out, "--formats", "exr,hdr,tif,dng,jpg,avif,png"]
    assert sample.main(again) == 0
    first = contents("in")
    assert sample.main(again) == 0
    assert contents("in") == first and len(first) == 10
    assert capsys.readouterr().err.splitlines()[-1] == "passed over: 9 made by X2HDR"


def test_results_of_the_first_version_are_no_inputs_either():
    for name in ("in/a.jpg", "in/out/a.jpg", "in/out/a_ev.png"):
        save(name)
    hdr_io.write(Path("in/out/a.exr"), torch.ones(3, 8, 8), {"checksum": "0badcafe"})
    assert convert("in") == 0 and listing(pattern="*.exr") == ["a.exr"]


def test_a_rerun_runs_the_model_only_for_what_changed(ran):
    save("in/a.png")
    save("in/b.png")
    assert convert("in") == 0
    shutil.move("in", "moved")
    assert convert("moved") == convert("moved", "--formats", "jpg") == 0 and ran == ["a.png", "b.png"]
    save("moved/b.png", 50)
    assert convert("moved") == convert("moved") == 0 and ran[2:] == ["b.png"]
    assert convert("moved/a.png", "--exposure", "1") == 0 and ran[3:] == ["a.png"]
    assert convert("moved/a.png", "--formats", "tif") == convert("moved") == 0 and ran[4:] == ["a.png"]
    assert convert("moved/b.png", "--steps", "3") == 0 and ran[5:] == ["b.png"]  # the same picture, so no new name
    assert listing(pattern="*.jpg") == ["a.jpg", "a_2.jpg", "b.jpg", "b_2.jpg"] and Path("out/a.tif").exists()


def test_a_new_sidecar_is_noticed(ran):
    save("in/a.jpg")
    assert convert("in") == 0
    Path("in/a.jpg.xmp").write_bytes(xmp.packet({"xmp:Rating": ["4"]}))
    assert convert("in") == convert("in") == 0 and len(ran) == 2
    assert hdr_io.attribute(Path("out/a_2.exr"), "rating") == "4"


@pytest.mark.parametrize("options", [["--prompt", "a hall"], ["--strength", "0", "--no-fuse"]])
def test_an_option_that_would_be_ignored_is_refused_once(options, capsys):
    save("in/a.jpg"), save("in/b.jpg")
    assert convert("in", *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert ".jpg" not in line


def test_other_weights_are_noticed_even_under_the_same_name(capsys):
    lora = Path(shutil.copy(ASSETS / "nano/text2hdr_lora.safetensors", "lora.safetensors"))
    command = ["--model=nano", "--prompt=a room", "--steps=1", "--width=16", f"--lora={lora}"]
    assert sample.main(command) == sample.main(command) == 0 and capsys.readouterr().out.count("already done") == 1
    assert sample.main([*command, "--lora-scale=0.5"]) == 0 and "text_001_2.exr" in listing()
    lora.write_bytes(lora.read_bytes()[:-2000] + bytes(2000))
    assert sample.main(command) == 0 and "already done" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a.exr", "a.jpg", "a_ev.png", ".x2hdr/a.json", ".x2hdr/a.js"])
def test_a_damaged_result_is_mended(name):
    save("a.png")
    assert convert("a.png") == 0
    whole, path = contents(), Path("out", name)
    data = path.read_bytes()
    for damage in (lambda: path.write_bytes(data[:-9]), path.unlink):
        damage()
        assert convert("a.png") == 0 and contents() == whole and path.read_bytes() == data


def test_a_result_that_was_edited_is_kept_aside(capsys):
    save("a.png")
    assert convert("a.png") == 0
    whole = contents()
    edited = whole["a.jpg"][:-9] + b"my rating"
    Path("out/a.jpg").write_bytes(edited)
    assert convert("a.png") == 0 and contents() == whole | {"a_earlier1.jpg": edited}
    assert "a_earlier1.jpg" in capsys.readouterr().err


def test_a_new_format_does_not_take_the_name_of_a_users_file():
    save("a.jpg")
    original = Path("a.jpg").read_bytes()
    assert convert("a.jpg", "--out", ".", "--formats", "exr") == convert("a.jpg", "--out", ".") == 0
    assert Path("a.jpg").read_bytes() == original and listing(".", "*.jpg") == ["a.jpg", "a_2.jpg"]


@pytest.mark.parametrize("out", ["out", "out/x.exr"])
def test_runs_at_the_same_time_lose_and_mix_nothing(out, monkeypatch):
    write, together = files.write, threading.Barrier(2)

    def late_write(path, data):  # with no lock, both runs get here with the same name
        with suppress(threading.BrokenBarrierError):
            together.wait(0.3)
        write(path, data)

    def run(level):
        picture = export.Export(Result(torch.full((3, 8, 8), level), {"model": str(level)}, fused=True))
        target = sample_outputs.choose(out, None, 1, [])
        if out == "out":
            target.write(picture, Path("x"), str(level), "x.png")
            return target.write_page()
        return target.write(picture)

    monkeypatch.setattr(files, "write", late_write)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, [0.25, 0.5]))
    assert sorted(float(hdr_io.read(Path("out", name)).max()) for name in listing(pattern="*.exr")) == [0.25, 0.5]
    assert out != "out" or Path("out/index.html").read_text("utf-8").count('"name": "x') == 2


def test_a_killed_run_blocks_nothing_and_the_next_goes_on(ran):
    save("in/a.png")
    save("in/b.png")
    killed = """
import os, sample
from x2hdr_lib.cli import sample_outputs as o
place = o.place
o.place = lambda path, data: os._exit(9) if path.name == "b.jpg" else place(path, data)
sample.main(["--model=none", "--ldr=in"])"""
    assert python(killed).wait() == 9 and "b.exr" in listing()
    assert convert("in") == 0 and ran == ["b.png"] and len(listing()) == 7


def test_ctrl_c_keeps_what_was_finished(before_model, capsys):
    def interrupt(source):
        if source.path.name == "c.png":
            raise KeyboardInterrupt

    for name in "abcde":
        save(f"in/{name}.png")
    before_model(interrupt)
    assert convert("in", "--formats", "jpg") == 130 and listing() == ["a.jpg", "b.jpg", "index.html"]
    assert capsys.readouterr().err == "interrupted\n"


def test_a_closed_pipe_stops_nothing_and_libraries_add_no_lines():
    for name in "ac":
        save_dng(f"in/{name}.dng", torch.rand(3, 32, 48))
    hdr_io.write(Path("in/b.exr"), torch.rand(3, 64, 64))
    Path("in/b.exr").write_bytes(Path("in/b.exr").read_bytes()[:9000])
    code = "import sample; raise SystemExit(sample.main(['--model=none', '--raw=in', '--formats=jpg']))"
    process = python(code, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process.stdout.close()
    (line,) = process.stderr.read().splitlines()
    assert process.wait() == 1 and "b.exr" in line and listing() == ["a.jpg", "c.jpg", "index.html"]


@pytest.mark.parametrize("step", ["open_header", "read"])
def test_whatever_a_reader_raises_is_one_line(step, monkeypatch, capsys):
    original = getattr(photo, step)
    monkeypatch.setattr(photo, step, lambda path: {}["tag"] if path.name == "a.png" else original(path))
    save("in/a.png")
    save("in/b.png")
    assert convert("in") == 1 and listing(pattern="*.exr") == ["b.exr"]
    assert capsys.readouterr().err == f"error: {Path('in/a.png')}: failed with KeyError: 'tag'\n"


@pytest.mark.parametrize(
    ("error", "option", "advice"),
    [
        (MemoryError(), "--steps=1", "the input's full size"),
        (RuntimeError("can't allocate memory"), "--no-fuse", "lower --width"),
        (torch.OutOfMemoryError("CUDA out of memory"), "--steps=1", "--bits 8"),
    ],
)
def test_advice_on_memory_fits_the_run(error, option, advice, before_model, capsys):
    def exhaust(source):
        if source.path.name == "a.png":
            raise error

    save("in/a.png")
    save("in/b.png")
    before_model(exhaust)
    assert convert("in", option) == 1 and advice in capsys.readouterr().err and "b.exr" in listing()


@pytest.mark.parametrize(("failing", "written"), [("ac", ["b.exr", "d.exr"]), ("abcd", [])])
def test_a_picture_that_fails_in_the_model_ends_no_batch_but_a_broken_model_does(
    failing, written, before_model, capsys
):
    def fail(source):
        if source.path.stem in failing:
            raise ValueError("no good")

    for name in "abcd":
        save(f"in/{name}.png")
    before_model(fail)
    assert convert("in") == 1 and listing(pattern="*.exr") == written
    assert len(capsys.readouterr().err.splitlines()) == 2


def test_500_mixed_files_go_through_in_order_with_flat_memory(before_model, capsys, request):
    for n in range(500):
        path = Path(f"in/{n // 100}/{n:03}.{['png', 'jpg', 'tif', 'webp', 'bmp'][n % 5]}")
        save(path, n % 256)
        if n % 50 == 0:
            path.write_bytes(path.read_bytes()[:30])
    seen, alive = [], []

    def count(source):
        seen.append(weakref.ref(source.linear))
        alive.append(sum(reference() is not None for reference in seen))

    before_model(count)
    gc.disable()  # a picture in a cycle of references would wait for the collector
    request.addfinalizer(gc.enable)
    assert convert("in", "--formats", "exr") == 1
    out, err = capsys.readouterr()
    written = [line.split()[0] for line in out.splitlines() if ".exr" in line]
    assert written == sorted(written) and len(written) == len(listing(pattern="*.exr")) == 490
    assert len(err.splitlines()) == 10 and max(alive) <= 3


def test_the_next_is_read_and_the_last_written_while_the_model_works(before_model, monkeypatch):
    events = {name: threading.Event() for name in ("read c.png", "model b.png", "place a.exr")}
    read, place = photo.read, sample_outputs.place

    def note(event):
        events.get(event, threading.Event()).set()

    def model(source):
        note(f"model {source.path.name}")
        assert source.path.name != "b.png" or (events["read c.png"].wait(10) and events["place a.exr"].wait(10))

    def slow_place(path, data):
        assert events["model b.png"].wait(10)
        place(path, data)
        note(f"place {path.name}")

    for name in "abc":
        save(f"in/{name}.png")
    monkeypatch.setattr(photo, "read", lambda path: (note(f"read {path.name}"), read(path))[1])
    monkeypatch.setattr(sample_outputs, "place", slow_place)
    before_model(model)
    assert convert("in") == 0


def test_a_bracket_is_the_frames_named_or_those_of_one_folder(scene, capsys):
    Path("in").mkdir()
    frames = [str(save_dng(f"in/room/{n}.dng", scene / 4**n)) for n in range(2)]
    shutil.copytree("in/room", "in/broken")
    Path("in/broken/2.dng").touch()
    command = ["--model=none", "--formats=exr", "--bracket", "--raw"]
    assert sample.main([*command, *frames]) == 0 and sample.main([*command, "in"]) == 1
    assert listing(pattern="*.exr") == ["0.exr", "room/0.exr"] and contents()["0.exr"] == contents()["room/0.exr"]
    out, err = capsys.readouterr()
    assert " + ".join(frames) in out and "2.dng: the file is empty" in err


@pytest.mark.parametrize("out", ["2024.06.01", "run.v2", "my.results", "photos.old/", "there.old"])
def test_a_folder_may_have_dots_in_its_name(out):
    save("a.png")
    Path("there.old").mkdir()
    assert convert("a.png", "--out", out) == 0 and Path(out, "a.exr").is_file()


@pytest.mark.parametrize("option", ["--out=x.jxl", "--out=x.WEBP", "--formats=jpg,gif", "--formats=exr --out=x.jpg"])
def test_a_format_that_cannot_be_written_is_told_at_once(option, ran, capsys):
    save("a.png")
    assert convert("a.png", *option.split()) == 1 and not ran and os.listdir() == ["a.png"]
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("ending", ["--d 7", "--d=7", "--d7", "--seed 7", "--seed = 7 ", "--Seed\xa07"])
def test_a_seed_in_a_prompt_file_as_people_write_it(ending):
    assert prompts.parse(f"a room -- 2 lamps --width=32\t{ending}") == ("a room -- 2 lamps", {"seed": 7, "width": 32})


@pytest.mark.parametrize(
    "line", ["a --w 8 --l 7", "--seed 7 a room", "a --seed", "a —seed 7", "a --w --h 8", "a --s 2.5"]
)
def test_no_option_becomes_part_of_a_prompt(line):
    with pytest.raises(ValueError, match="cannot use|not a valid"):
        prompts.parse(line)


def test_spaces_pasted_from_a_web_page_are_spaces():
    Path("p.txt").write_text("a\xa0room\xa0--d\xa07", "utf-8")
    assert prompts.read(Path("p.txt")) == [("a room", {"seed": 7})]


def test_numpy_numbers_are_options_too():
    nano = x2hdr.load("text", "nano")
    plain = x2hdr.text_to_hdr(nano, "a room", seed=3, steps=1, width=16)
    assert torch.equal(
        plain, x2hdr.text_to_hdr(nano, "a room", seed=np.int64(3), steps=np.uint8(1), width=np.int32(16))
    )
    with pytest.raises(ValueError, match="whole number"):
        x2hdr.text_to_hdr(nano, "a room", seed=1.5)
