"""Skips the tests that this machine cannot run. In CI, only those that need a GPU may skip."""

import functools
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

import tests.rare_collections  # noqa: F401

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


def pytest_runtest_setup(item):
    unavailable = pytest.fail if os.environ.get("CI") else pytest.skip
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hub") and not _hub_is_reachable():
        unavailable("huggingface.co cannot be reached")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        unavailable("needs chromium on PATH")
    if item.get_closest_marker("fake_cuda") and (reason := _why_no_fake_cuda()):
        unavailable(reason)
