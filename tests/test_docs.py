"""The docs and the lessons agree with the code: snippets run, commands parse, and what they point at exists."""

import ast
import code
import re
import shlex
import traceback
from pathlib import Path
from pkgutil import resolve_name

import pytest

import evaluate
import sample
import train
from x2hdr_lib.training import train_settings

ROOT = Path(train.__file__).parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = {path.stem: path.read_text("utf-8") for path in sorted(ROOT.glob("*.py"))}
LESSONS = {name: ast.get_docstring(ast.parse(source)) for name, source in MODULES.items()}
COMMANDS = {"sample": sample, "train": train, "evaluate": evaluate}
LAYERS = [  # from the top: a module imports from its own layer or from those below
    "sample train evaluate",
    "cli jobs report capture_experiments latent_experiments",
    "train_settings trainer crops latent_cache latent_recipes nano_recipes pixel_recipes",
    "x2hdr picture_options loader backbones fuse highlights denoise ldr_diffusion",
    "pu21 diffusion lora hdr_metrics muon",
    "model_parts layers flux_model sd15_model pixel_model vae text_encoder tokenizer perceptual",
    "rgb hdr_io camera photo simulate brackets hdr_data prompts checkpoint layouts devices files",
]


def page(name):
    return (ROOT / name).read_text("utf-8")


@pytest.mark.parametrize("name", ["walkthrough", "reference"])
def test_snippets_run_and_the_figures_that_they_draw_are_shown(name):
    text = page(f"docs/{name}.md")
    snippets = re.findall(r"```python\n(.*?)```", text, re.S)
    assert snippets
    console = code.InteractiveConsole()  # as if pasted into python, which is stricter about blank lines than exec
    console.showtraceback = console.showsyntaxerror = lambda *_, **__: pytest.fail(traceback.format_exc())
    for line in "\n".join(snippets).split("\n"):
        console.push(line)
    assert name == "reference" or all(f"figures/{path.stem}.jpg" in text for path in Path("out").iterdir())


@pytest.mark.parametrize("name", MODULES)
def test_each_module_opens_with_a_lesson_and_something_to_run(name):
    commands = re.findall(r"^    (python .*)", LESSONS[name], re.M)
    assert commands and LESSONS[name].count("\n\n") >= 2
    Path("x2hdr_assets").symlink_to(ROOT / "x2hdr_assets")
    for words in (shlex.split(command, comments=True) for command in commands):
        if words[1] == "-c":
            exec(words[2], {})


def test_every_command_in_the_docs_and_lessons_parses():
    text = "\n".join([*(path.read_text("utf-8") for path in PAGES), *LESSONS.values()])
    found = re.findall(r"(?:python|node \d) (sample|train|evaluate)\.py ([^`&\n]*)", text.replace("$task", "text"))
    assert len(found) > 50
    for name, line in found:
        words = shlex.split(line, comments=True)
        assert all((ROOT / word).exists() for word in words if word.startswith("x2hdr_assets")), line
        COMMANDS[name].parser().parse_args(words)


def test_each_equation_is_found_in_the_one_function_that_the_table_names():
    rows = re.findall(r"^\| ((?:Dalal )?Eq\. \d) \|.*\[`([\w.]+)`\]\(\.\./(\w+)\.py\)", page("docs/papers.md"), re.M)
    assert [row[0] for row in rows] == [f"Eq. {n}" for n in "123456"] + [f"Dalal Eq. {n}" for n in "12345678"]
    for label, function, module in rows:
        assert function.startswith(f"{module}.") and f"{label}:" in resolve_name(function).__doc__
        assert len(re.findall(f"(?<!Dalal ){label}:", "".join(MODULES.values()))) == 1


def test_every_name_in_the_docs_and_the_comments_exists():
    text = "\n".join([*(path.read_text("utf-8") for path in PAGES), *MODULES.values()])
    names = [name for name in re.findall(r"`(\w+\.[\w.]+)`", text) if name.split(".")[0] in MODULES]
    assert len(names) > 50
    assert all(resolve_name(name) for name in names if not name.endswith((".py", ".safetensors")))
    assert set(re.findall(r"(?<![/\w*])(\w+)\.py\b", text)) <= set(MODULES)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)", path.read_text("utf-8")):
        assert (path.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (path.parent / target).read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reading_order_names_each_module_once():
    order = page("README.md").partition("## Reading order")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"`(\w+)`", order)) == sorted(MODULES)


def test_imports_point_down_the_layers():
    depth = {name: i for i, layer in enumerate(LAYERS) for name in layer.split()}
    for name, source in MODULES.items():
        imported = set(re.findall(r"^ *(?:import|from) (\w+)", source, re.M)) & MODULES.keys()
        assert all(depth[other] >= max(1, depth[name]) for other in imported), name


def test_the_table_of_defaults_is_the_codes():
    found = {}
    for row in re.findall(r"^\| `(?:flux|sd15|nano|pixel)`.*", page("docs/training.md"), re.M):
        models, tasks, _, *numbers = row.split("|")[1:-1]
        for key in ((m, t) for m in re.findall(r"[\w-]+", models) for t in re.findall(r"[\w-]+", tasks)):
            found[key] = [float(n.strip() or 0) for n in numbers]
    columns = ("size", "steps", "batch", "lr", "rank")
    assert found == {key: [values.get(n, 0) for n in columns] for key, values in train_settings.DEFAULTS.items()}
    assert set(train.TASKS) == {task for _, task in found}
