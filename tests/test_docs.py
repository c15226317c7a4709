"""The docs' snippets run, and what the docs point at exists."""

import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import settings
import train

ROOT = Path(train.__file__).parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["walkthrough", "reference"])
def test_snippets_run(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.S)
    assert snippets
    exec("\n".join(snippets), {})


def test_every_function_in_the_table_of_equations_exists():
    names = re.findall(r"`(\w+\.[\w.]+)`", (ROOT / "docs/papers.md").read_text("utf-8"))
    assert len(names) > 40 and all(resolve_name(name) for name in names if not name.endswith(".py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_table_of_defaults_is_the_codes():
    found = {}
    for row in re.findall(r"^\| `(?:flux|sd15|nano|pixel)`.*", (ROOT / "docs/training.md").read_text("utf-8"), re.M):
        models, tasks, _, *numbers = row.split("|")[1:-1]
        for key in ((m, t) for m in re.findall(r"[\w-]+", models) for t in re.findall(r"[\w-]+", tasks)):
            found[key] = [float(n.strip() or 0) for n in numbers]
    assert found == {
        key: [d.get(n, 0) for n in ("size", "steps", "batch", "lr", "rank")] for key, d in settings.DEFAULTS.items()
    }
