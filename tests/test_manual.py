"""Runs the manual's code as a reader would: page by page, in order, beside examples/."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pipeloom.simulator import Scenario
from tests.executor.launch.commands import command
from tests.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNERS = {"bash": ["bash", "-euo", "pipefail"], "python": [sys.executable]}
BLOCK = re.compile(r"(<!-- fragment -->\n)?^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SOURCE_PATH = re.compile(
    r"[` ]((?:simulator|executor|api|web|cli|tests|benchmarks|examples|\.ci)/[\w./-]*[\w/])"
)


def blocks(page):
    found = BLOCK.findall(page.read_text())
    return [(kind, code) for skipped, kind, code in found if kind in RUNNERS and not skipped]


def run(words, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        words, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def folder(tmp_path):
    for name in ("examples", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_a_pages_code_runs(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    for kind, code in blocks(page):
        lines = code.replace("\\\n", "").splitlines()
        if all(line.startswith("pipeloom ") for line in lines):  # These can skip importing torch.
            for line in lines:
                with command(folder / "logs", *shlex.split(line, comments=True)[1:]) as started:
                    assert started.wait() == 0, started.err
        else:
            (folder / "block").write_text(code)
            run([*RUNNERS[kind], "block"], folder)


def test_the_demo_trains_with_the_winner(folder):
    shown = run([sys.executable, "examples/demo.py", "demo"], folder)
    winner = re.search(r"Pick (\w+):", shown)[1]
    assert re.search(rf"{winner} +Predicted +Measured", shown)
    assert "Gradients match one process" in shown
    assert winner in (folder / "demo" / "report.html").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    paths = SOURCE_PATH.findall(BLOCK.sub("", page.read_text()))
    assert not [path for path in paths if not any(ROOT.glob(path.replace("NAME", "*")))]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme]


def test_the_reference_names_every_key():
    reference = (ROOT / "docs" / "scenario.md").read_text()
    assert not [key for key in Scenario.model_fields if f"`{key}`" not in reference]
