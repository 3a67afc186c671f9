"""The README and the docs run as they stand, link to what exists, and leave nothing out."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *DOCS]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)


def blocks(page, language):
    return [code for kind, code in FENCED.findall(page.read_text("utf-8")) if kind == language]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def links(page):
    """Each as the file that it leads to, and its anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in targets]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, "python"))
    ],
)
def test_block_runs(code, tmp_path):
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    # A block that crashes its worker on purpose is warned of that.
    unexpected = re.sub(r"(?m)^\S+ was (lost|restarted).*\n", "", run.stderr)
    assert (run.returncode, unexpected) == (0, "")


def test_fragments_are_python_and_no_block_escapes_by_its_label():
    for page in PAGES:
        labels = {kind for kind, _ in FENCED.findall(page.read_text("utf-8"))}
        assert labels <= {"python", "py", "sh", "text", "mermaid"}, page.name
        for code in blocks(page, "py"):
            ast.parse(code, page.name)


def test_links_lead_to_files_and_headings():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_paths_in_prose_exist():
    path = re.compile(r"`((?:tensact|actors|backends|tensors|tests|examples|benchmarks)/[\w./]*)`")
    named = {name for page in PAGES for name in path.findall(prose(page))}
    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_the_readme_links_to_every_page_and_example():
    assert {file.resolve() for file in [*DOCS, *EXAMPLES]} - {f for f, _ in links(README)} == set()


def test_a_test_loads_every_example():
    tests = "".join(file.read_text("utf-8") for file in (ROOT / "tests/examples").glob("*.py"))
    loaded = re.findall(r'"examples" / "(\w+)\.py"|^(?:import|from) (\w+)', tests, re.M)
    assert {file.stem for file in EXAMPLES} - {"".join(names) for names in loaded} == set()


def test_the_chart_shows_the_figures_of_its_page():
    chart = runpy.run_path(str(ROOT / "benchmarks/chart.py"))
    row = "| Work: time against Peer's | Tensact 1 s, Peer 2 s | 0.5× | ≤ 0.25× | MISSED |"
    assert chart["bars_in"](row) == [("Work / Peer", 2, 4, False)]
    assert (ROOT / "docs/performance.svg").read_text("utf-8") == chart["chart"]()
