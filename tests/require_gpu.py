"""The pytest plugin of `make test-gpu`, under which a skipped `gpu` test is a failure."""

import pytest
import torch
import torch.distributed as dist


def _lack():
    if not torch.backends.cuda.is_built():
        return (
            f"torch {torch.__version__} is a build without CUDA. Install a CUDA build, or name an "
            "environment that has one: make test-gpu GPU_PYTHON=/path/to/python"
        )
    if not torch.cuda.is_available():
        return (
            f"torch {torch.__version__} finds no GPU. Check nvidia-smi, CUDA_VISIBLE_DEVICES, and "
            f"that the driver supports CUDA {torch.version.cuda}."
        )
    return None if dist.is_nccl_available() else f"torch {torch.__version__} has no NCCL."


def pytest_configure():
    if lack := _lack():
        raise pytest.UsageError(f"the gpu tests cannot run: {lack}")


def pytest_report_header():
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    gpus = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    return f"{gpus}, torch {torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}"


def _fail(report):
    report.outcome, report.longrepr = "failed", f"a gpu test may not skip. {report.longrepr[-1]}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and not hasattr(report, "wasxfail"):
        _fail(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A module that skips as a whole, as by `importorskip`, never shows its marks."""
    report = yield
    if report.skipped and collector.path.is_file() and "mark.gpu" in collector.path.read_text():
        _fail(report)
    return report
