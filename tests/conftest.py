"""Skips the tests that this machine cannot run. In CI, only those that need a GPU may skip."""

import functools
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

import tests.rare_collections  # noqa: F401
from tests import peers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_token_cache(tmp_path_factory):
    os.environ["PIPELOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@functools.cache
def _hub_is_reachable():
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url("distilbert/distilgpt2", "config.json"), timeout=20)
    except Exception:
        return False
    return True


def _has_gpu():
    import torch

    return torch.cuda.is_available()


def _why_no_fake_cuda():
    from tests.fake_cuda.guard import why_unavailable

    return why_unavailable()


def _has_slurm():
    from tests.slurm_cluster import is_installed

    return is_installed()


def _can_make_namespaces():
    from tests.executor.launch.namespaces import are_available

    return are_available()


@pytest.fixture(scope="module")
def _slurm_daemons():
    from tests.slurm_cluster import running_cluster

    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(_slurm_daemons, monkeypatch):
    """An idle cluster, to which Slurm's commands go."""
    monkeypatch.setenv("SLURM_CONF", str(_slurm_daemons.configuration))
    yield _slurm_daemons
    _slurm_daemons.reset()


def pytest_runtest_setup(item):
    unavailable = pytest.fail if os.environ.get("CI") else pytest.skip
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hub") and not _hub_is_reachable():
        unavailable("huggingface.co cannot be reached")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        unavailable("needs chromium on PATH")
    if item.get_closest_marker("slurm") and not _has_slurm():
        unavailable("needs Slurm's daemons and munge")
    if item.get_closest_marker("namespaces") and not _can_make_namespaces():
        unavailable("needs `ip`, and the right to make network namespaces")
    if item.get_closest_marker("peers") and not peers.are_installed():
        unavailable("needs megatron-core and torchtitan: run `make peers`")
    if item.get_closest_marker("fake_cuda") and (reason := _why_no_fake_cuda()):
        unavailable(reason)


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on the ids, and gzipped or zipped bytes hold the time."""
    return argname if isinstance(val, bytes) else None
