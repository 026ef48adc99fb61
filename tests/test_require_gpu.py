"""`make test-gpu` cannot pass without running its tests."""

import pytest
import torch

from tests import require_gpu

pytest_plugins = ["pytester"]


@pytest.mark.parametrize(
    ("built", "found", "cause"),
    [(False, False, "build without CUDA"), (True, False, "finds no GPU"), (True, True, "no NCCL")],
)
def test_a_machine_that_cannot_run_them_is_refused(monkeypatch, built, found, cause):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: found)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    with pytest.raises(pytest.UsageError, match=cause):
        require_gpu.pytest_configure()


def test_a_skipped_gpu_test_or_module_fails(pytester, monkeypatch):
    monkeypatch.setattr(require_gpu, "_lack", lambda: None)
    monkeypatch.delattr(require_gpu, "pytest_report_header")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeini("[pytest]\nmarkers = gpu")
    marked = "import pytest\npytestmark = pytest.mark.gpu\n"
    pytester.makepyfile(
        test_runs=f"{marked}def test_it(): pass",
        test_skips=f"{marked}def test_it(): pytest.skip('needs two')",
        test_lacks_a_library=f"{marked}pytest.importorskip('no_such_library')",
        test_unrelated="import pytest\npytest.importorskip('no_such_library')",
    )
    words = ("-m", "gpu", "--continue-on-collection-errors")
    result = pytester.runpytest_inprocess(*words, plugins=[require_gpu])
    result.assert_outcomes(passed=1, failed=1, errors=1, skipped=1)
    result.stdout.fnmatch_lines(["*may not skip*needs two*"])
