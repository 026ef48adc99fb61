import ast
import importlib
import subprocess
import sys

import pytest

from tests.paths import ROOT, TESTS

MAY_IMPORT = {
    "simulator": set(),
    "executor": {"simulator"},
    "web": {"simulator"},
    "api": {"simulator", "web"},
    "cli": {"simulator", "executor", "web", "api"},
}
# Lowest first. A folder imports only earlier layers; those of one layer stand side by side.
LAYERS = {
    "simulator": (
        *("base", "schedules", "spec", "costs", "plan", "engine", "planning", "results"),
        "formats searching analysis inference",
        "calibration sizing slurm",
    ),
    "executor": (
        *("base", "autograd comm", "parallel", "runtime", "models launch data checkpoints"),
        *("training inference", "profiling", "doctor"),
    ),
}
HEAVY = {"torch", "plotly", "fastapi", "ortools", "numpy", "huggingface_hub"}


def imported_by(part):
    for path in (ROOT / part).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    modules = list(imported_by(part))
    assert {name[1] for name in modules if name[0] == "pipeloom"} <= MAY_IMPORT[part] | {part}
    libraries = {name[0] for name in modules}
    assert ("torch" in libraries) == (part == "executor")
    assert ("fastapi" in libraries) == (part == "api")


@pytest.mark.parametrize("part", LAYERS)
def test_a_folder_imports_only_the_layers_below_it(part):
    level = {name: index for index, layer in enumerate(LAYERS[part]) for name in layer.split()}
    at_top = {path.relative_to(ROOT / part).parts[0] for path in (ROOT / part).rglob("*.py")}
    assert at_top - {"__init__.py", "__main__.py"} == set(level)
    for folder in level:
        own = (name for name in imported_by(f"{part}/{folder}") if name[:2] == ["pipeloom", part])
        others = {name[2] for name in own} - {folder}
        assert others <= {name for name in level if level[name] < level[folder]}, folder


@pytest.mark.parametrize("part", LAYERS)
def test_the_tests_mirror_the_layers(part):
    folders = " ".join(LAYERS[part]).split()
    tested = {path.parent.relative_to(TESTS / part) for path in (TESTS / part).rglob("test_*.py")}
    assert {str(path).split("/")[0] for path in tested} - {"fake_cuda"} <= set(folders)


@pytest.mark.parametrize("arguments", [["simulate", "--model", "tiny", "--pp", "2"], ["--help"]])
def test_light_commands_load_no_heavy_library(arguments):
    loaded = python(
        "import atexit, sys; from pipeloom.cli.main import main\n"
        f"atexit.register(lambda: print(*sys.modules)); main({arguments})"
    )
    assert not HEAVY & set(loaded.split())


def test_importing_the_package_changes_no_global_state():
    unchanged = python(
        "import gc, importlib, logging, os, pkgutil, random, signal, sys, threading\n"
        "import fastapi, ortools.sat.python.cp_model, rich.console, torch, torch._dynamo\n"
        "def state(): return (dict(os.environ), random.getstate(), [*logging.root.handlers],\n"
        "    logging.root.level, [signal.getsignal(s) for s in (2, 15)],\n"
        "    threading.active_count(),\n"
        "    torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist(),\n"
        "    torch.nn.Linear.forward, sys.getrecursionlimit(), sys.excepthook, gc.isenabled())\n"
        "before = state()\n"
        f"for part in {list(MAY_IMPORT)}:\n"
        "    package = importlib.import_module('pipeloom.' + part)\n"
        "    for module in pkgutil.walk_packages(package.__path__, package.__name__ + '.'):\n"
        "        if not module.name.endswith('__main__'): importlib.import_module(module.name)\n"
        "print(state() == before)"
    )
    assert unchanged == "True"


@pytest.mark.parametrize("part", ["simulator", "executor"])
def test_every_public_name_can_be_imported(part):
    package = importlib.import_module(f"pipeloom.{part}")
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
