"""The docs and the layout agree with the code: snippets run, commands parse, and what they point at exists."""

import ast
import code
import re
import shlex
import sys
import tomllib
import traceback
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

import sample
import train
from x2hdr_lib.cli import evaluate
from x2hdr_lib.training import train_settings

ROOT = Path(train.__file__).parent
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
SOURCES = {  # by the name under which each is imported
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.py"), *ROOT.glob("x2hdr_lib/*/[!_]*.py")])
}
LESSONS = {name: ast.get_docstring(ast.parse(source)) or "" for name, source in SOURCES.items()}
MATHEMATICS = ["pu21", "diffusion", "lora", "flux_model", "sd15_model"]
TOP_LEVEL = [*MATHEMATICS, "x2hdr", "train", "sample", "evaluate"]
FOLDERS = ["pictures", "models", "restore", "training", "evaluation", "cli"]  # each imports only those before it
COMMANDS = {"sample": sample, "train": train, "evaluate": evaluate}


def imports(name):
    """The packages and the project's folders that a module imports, at its top or inside a function."""
    found = []
    for node in ast.walk(ast.parse(SOURCES[name])):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found += [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
    return {full.removeprefix("x2hdr_lib.").split(".")[0] for full in found}


def resolves(name):
    """Whether a module whose file has the name's first part holds the rest, as an attribute or a dataclass's field."""
    first, *middle, last = name.split(".")
    for module in (full for full in SOURCES if full.split(".")[-1] == first):
        try:
            owner = resolve_name(f"{module}:{'.'.join(middle)}") if middle else import_module(module)
        except AttributeError:
            continue
        if hasattr(owner, last) or last in getattr(owner, "__annotations__", {}):
            return True
    return False


# The layout


def test_the_top_level_is_the_paper_and_the_launcher_is_not_installed():
    assert sorted(name for name in SOURCES if "." not in name) == sorted(TOP_LEVEL)
    assert {name.split(".")[1] for name in SOURCES if "." in name} == set(FOLDERS)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    assert sorted(project["tool"]["setuptools"]["py-modules"]) == sorted(set(TOP_LEVEL) - {"evaluate"})
    assert {resolve_name(entry) for entry in project["project"]["scripts"].values()} == {
        m.main for m in COMMANDS.values()
    }


def test_the_mathematics_imports_only_torch_and_itself():
    allowed = {"torch", "tqdm", *MATHEMATICS, *sys.stdlib_module_names}
    assert {name: imports(name) - allowed for name in MATHEMATICS if imports(name) - allowed} == {}


def test_each_folder_imports_only_those_before_it():
    wrong = {}
    for name in (name for name in SOURCES if "." in name):
        folder = name.split(".")[1]
        banned = {*FOLDERS[FOLDERS.index(folder) + 1 :], "sample", "evaluate"}
        banned |= set() if folder in ("evaluation", "cli") else {"x2hdr", "train"}
        banned |= {"flux_model", "sd15_model"} if folder == "pictures" else set()
        if imports(name) & banned:
            wrong[name] = imports(name) & banned
    assert wrong == {}


def test_each_file_opens_with_a_lesson_and_each_command_with_something_to_run():
    assert [name for name, lesson in LESSONS.items() if not lesson] == []
    assert [name for name in TOP_LEVEL if "\n\n" not in LESSONS[name]] == []
    assert [name for name in COMMANDS if f"    python {name}.py" not in LESSONS[name]] == []
    assert [name for name, lesson in LESSONS.items() if "python -c" in lesson] == []


def test_the_reading_order_names_each_top_level_file_and_each_folder():
    order = PAGES["README.md"].partition("## Reading order")[2].partition("\n## ")[0]
    wanted = [f"{name}.py" for name in TOP_LEVEL] + [f"{name}/" for name in FOLDERS]
    assert [name for name in wanted if name not in order] == []


# What can be run


@pytest.mark.parametrize("name", sorted(name for name, text in PAGES.items() if "```python" in text))
def test_snippets_run_and_the_walkthrough_shows_the_figures_that_it_draws(name):
    snippets = re.findall(r"```python\n(.*?)```", PAGES[name], re.S)
    console = code.InteractiveConsole()  # as if pasted into python, which is stricter about blank lines than exec
    console.showtraceback = console.showsyntaxerror = lambda *_, **__: pytest.fail(traceback.format_exc())
    for line in "\n".join(snippets).split("\n"):
        console.push(line)
    if name == "docs/walkthrough.md":
        assert [path.name for path in Path("out").iterdir() if f"figures/{path.stem}.jpg" not in PAGES[name]] == []


def test_every_command_in_the_docs_and_lessons_parses(capsys):
    text = "\n".join([*PAGES.values(), *LESSONS.values()]).replace("$task", "text").replace("\\\n", " ")
    found = re.findall(r"(?:python|node \d) (sample|train|evaluate)\.py ([^`&|\n]*)", text)
    assert len(found) > 50
    wrong = []
    for name, line in found:
        words = shlex.split(line.replace("\\", "/"), comments=True)
        try:
            COMMANDS[name].parser().parse_args(words)
        except SystemExit as stop:
            wrong += [f"{name}.py {line}"] if stop.code else []
        wrong += [word for word in words if word.startswith("x2hdr_assets") and not (ROOT / word).exists()]
    assert wrong == []


# What is pointed at


def test_each_equation_is_found_in_the_one_function_that_the_table_names():
    rows = re.findall(
        r"^\| ((?:Dalal )?Eq\. \d) \|.*\[`([\w.]+)`\]\(\.\./([\w/]+)\.py\)", PAGES["docs/papers.md"], re.M
    )
    assert [row[0] for row in rows] == [f"Eq. {n}" for n in "123456"] + [f"Dalal Eq. {n}" for n in "12345678"]
    for label, function, file in rows:
        module, _, inside = function.partition(".")
        assert Path(file).name == module and f"{label}:" in resolve_name(f"{file.replace('/', '.')}:{inside}").__doc__
        assert len(re.findall(f"(?<!Dalal ){label}:", "".join(SOURCES.values()))) == 1, label


def test_every_section_table_and_figure_of_both_papers_has_a_row():
    _, first, second, _ = PAGES["docs/papers.md"].split("\n## ")
    x2hdr_sections = re.split(" ", "1 2 3.1 3.2 4 5 6.1 6.2 6.3 6.4 7 8 A B C E") + [f"D.{n}" for n in range(1, 12)]
    dalal_sections = re.split(" ", "1 2.1 2.2 2.3 2.4 3 3.1 3.2 3.3 3.4 4 5.1 5.2 6 7")
    for text, sections, figures in (first, x2hdr_sections, 21), (second, dalal_sections, 2):
        listed = {part for cell in re.findall(r"^\| (.*?) \|", text, re.M) for part in cell.split(", ")}
        wanted = [*sections, *(f"Table {n}" for n in range(1, 6)), *(f"Fig. {n}" for n in range(1, figures + 1))]
        assert [name for name in wanted if name not in listed] == []


@pytest.mark.parametrize("texts", [PAGES, SOURCES], ids=["docs", "comments"])
def test_every_name_and_file_that_is_mentioned_exists(texts):
    modules = {name.split(".")[-1] for name in SOURCES} - {"model"}  # `model.x` is an object's attribute
    files = {path.stem for pattern in ("*.py", "x2hdr_lib/*/*.py", "[bdt]*/*.py") for path in ROOT.glob(pattern)}
    wrong = []
    for place, text in texts.items():
        names = [name for name in re.findall(r"`(\w+\.[\w.]*\w)[`(]", text) if name.split(".")[0] in modules]
        names = [name for name in names if not re.search(r"\.(py|safetensors|jsonl?|html|exr|jpg|png|txt|md)$", name)]
        wrong += [(place, name) for name in names if not resolves(name)]
        wrong += [(place, f"{name}.py") for name in re.findall(r"(?<![\w*])(\w+)\.py\b", text) if name not in files]
    assert wrong == []


def test_links_lead_somewhere():
    wrong = []
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
            path = (ROOT / name).parent / target if target else ROOT / name
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M) if anchor and path.is_file() else []
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            if not path.exists() or (anchor and anchor not in anchors):
                wrong.append((name, target, anchor))
    assert wrong == []


def test_the_table_of_defaults_is_the_codes():
    found = {}
    for row in re.findall(r"^\| `(?:flux|sd15|nano|pixel)`.*", PAGES["docs/training.md"], re.M):
        models, tasks, _, *numbers = row.split("|")[1:-1]
        for key in ((m, t) for m in re.findall(r"[\w-]+", models) for t in re.findall(r"[\w-]+", tasks)):
            found[key] = [float(cell.split(",")[0].strip() or 0) for cell in numbers]
    columns = ("size", "steps", "batch", "lr", "rank")
    defaults = train_settings.DEFAULTS.items()
    assert found == {key: [values.get(n, 0) for n in columns] for key, values in defaults}
