"""A checkpoint's checksums, and checkpoints that would run code. Each test has its own copy."""

import hashlib
import io
import json
import os
import pickle
import shutil

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from pipeloom.executor import InferencePipeline
from pipeloom.executor.checkpoints import checkpoint as checkpoints
from pipeloom.executor.checkpoints.checkpoint import find_checkpoint, verify_checkpoint
from pipeloom.executor.training.resolver import source_to_resume
from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import refusal, resume, saved_weights
from tests.paths import TESTS
from tests.ranks import run_on_ranks

_SAMPLES = TESTS / "samples"


def _copy(version, tmp_path):
    """Return a sample's copy, and the checkpoint in it."""
    folder = shutil.copytree(_SAMPLES / f"v{version}" / "run", tmp_path / "run")
    return folder, RunFolder(folder).latest_checkpoint()


def _flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def _edit_manifest(checkpoint, change):
    file = checkpoint / "checkpoint.json"
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def _replace_file(checkpoint, name, data):
    """Store a file together with the size that makes it pass for whole."""
    (checkpoint / name).write_bytes(data)
    _edit_manifest(checkpoint, lambda document: document["file_bytes"].update({name: len(data)}))


def _metadata(checkpoint):
    return pickle.loads((checkpoint / ".metadata").read_bytes())


def _contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class _MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_version_2_checkpoint_resumes():
    result = resume(_SAMPLES / "v2" / "run", steps=3, verify=True)
    assert result["first_step"] == 3 and result["ok"]
    assert result["losses"] == pytest.approx([2.153355], rel=1e-4)  # Of an uninterrupted run.


def test_a_version_1_run_goes_on_in_version_2_which_torch_reads_too(tmp_path):
    folder, _ = _copy(1, tmp_path)
    resume(folder, {"pp": 1, "dp": 2, "micro_batches": 1, "zero": 1}, steps=3, out=folder)
    path, manifest, _ = find_checkpoint(folder)
    files = [file for file in path.iterdir() if file.name != "checkpoint.json"]
    assert manifest.format_version == 2
    assert manifest.file_sha256 == {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files
    }
    dcp_to_torch_save(path, tmp_path / "whole.pt")
    theirs = torch.load(tmp_path / "whole.pt")
    for name, weight in saved_weights(folder).items():
        assert torch.equal(weight, theirs[f"weights/{name}"])


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp", "__1_0.distcp"])
def test_one_changed_bit_is_refused_by_every_use_and_changes_nothing(name, tmp_path):
    folder, checkpoint = _copy(2, tmp_path)
    _flip(checkpoint / name, 5000)
    before, message = _contents(folder), f"is damaged: {name} does not match its checksum."
    source = source_to_resume(RunOptions(resume=folder), {})
    for flags in ({"steps": 3, "out": folder}, {"eval": True}, {"export": tmp_path / "model"}):
        assert message in refusal(source, resume=folder, **flags)
    with pytest.raises(InputError, match=message):
        InferencePipeline(Scenario(model=source.setup.model, pp=1, seq_len=4), checkpoint=folder)
    assert _contents(folder) == before and not (tmp_path / "model").exists()


def _files_hashed(checkpoint):
    names, file_sha256 = [], checkpoints.file_sha256
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            checkpoints, "file_sha256", lambda file: names.append(file.name) or file_sha256(file)
        )
        verify_checkpoint(checkpoint)
    return names


def test_the_ranks_share_the_files_out():
    by_rank = run_on_ranks(3, _files_hashed, find_checkpoint(_SAMPLES / "v2" / "run"))
    assert list(by_rank) == [[".metadata"], ["__0_0.distcp"], ["__1_0.distcp"]]


@pytest.mark.parametrize(
    "change",
    [
        lambda document: document["progress"].update(sequences=6),
        lambda document: document["settings"].update(lr=0.3),
        lambda document: document["file_sha256"].pop("__1_0.distcp"),
        lambda document: document.update(format_version=1),
        lambda document: document.pop("sha256"),
    ],
)
def test_a_changed_manifest_is_refused(change, tmp_path):
    folder, checkpoint = _copy(2, tmp_path)
    _edit_manifest(checkpoint, lambda document: None)
    assert find_checkpoint(folder).progress.step == 2  # Other white space is no change.
    _edit_manifest(checkpoint, change)
    with pytest.raises(InputError, match=r"checkpoint\.json: .*does not match its checksum"):
        find_checkpoint(folder)


def test_a_changed_weight_is_refused_in_version_1_too(tmp_path):
    folder, checkpoint = _copy(1, tmp_path)
    weight = next(iter(saved_weights(folder).values()))
    file = checkpoint / "__0_0.distcp"
    _flip(file, file.read_bytes().index(weight.numpy().tobytes()))
    with pytest.raises(InputError, match=r"damaged: __0_0\.distcp .* does not match its checksum"):
        saved_weights(folder)


def test_metadata_that_leaves_a_weight_out_is_refused(tmp_path):
    folder, checkpoint = _copy(1, tmp_path)
    metadata = _metadata(checkpoint)
    for tensor in metadata.state_dict_metadata.values():
        tensor.chunks.clear()
    _replace_file(checkpoint, ".metadata", pickle.dumps(metadata))
    with pytest.raises(InputError, match="does not list every part of weights/"):
        saved_weights(folder)


def test_metadata_cannot_lead_outside_the_checkpoint(tmp_path):
    folder, checkpoint = _copy(1, tmp_path)
    metadata = _metadata(checkpoint)
    for place in metadata.storage_data.values():
        place.relative_path = str(shutil.copy(checkpoint / place.relative_path, tmp_path))
    _replace_file(checkpoint, ".metadata", pickle.dumps(metadata))
    with pytest.raises(InputError, match="outside the checkpoint's files"):
        saved_weights(folder)


@pytest.mark.parametrize("version", [1, 2])
def test_code_in_the_metadata_is_not_run(version, tmp_path):
    folder, checkpoint = _copy(version, tmp_path)
    file, marker = checkpoint / ".metadata", tmp_path / "ran"
    file.write_bytes(pickle.dumps(_MakesFolder(marker)).ljust(file.stat().st_size))
    with pytest.raises(InputError, match=r"\.metadata cannot be read: it would run \w+\.mkdir"):
        saved_weights(folder)  # This does not compare the file's checksum, which can be forged.
    assert not marker.exists()
    _metadata(checkpoint)
    assert marker.exists()  # As torch's own reader would have done.


@pytest.mark.parametrize("as_zip", [True, False])
def test_code_in_place_of_a_tensor_is_not_run(as_zip, tmp_path):
    folder, checkpoint = _copy(1, tmp_path)
    item, marker, metadata = io.BytesIO(), tmp_path / "ran", _metadata(checkpoint)
    torch.save(_MakesFolder(marker), item, _use_new_zipfile_serialization=as_zip)
    for place in metadata.storage_data.values():
        place.relative_path, place.offset, place.length = "__0_0.distcp", 0, item.tell()
    _replace_file(checkpoint, "__0_0.distcp", item.getvalue())
    _replace_file(checkpoint, ".metadata", pickle.dumps(metadata))
    with pytest.raises(InputError, match=r"damaged: __0_0\.distcp cannot be read"):
        saved_weights(folder)
    assert not marker.exists()


@pytest.mark.parametrize(
    "stages", ["run/own.py:describe", "run.own:describe", "run.other:describe"]
)
def test_a_module_in_the_runs_folder_is_not_imported_unasked(stages, tmp_path, monkeypatch):
    folder, checkpoint = _copy(1, tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in ("own.py", "__init__.py"):
        (folder / name).write_text("import os; os.mkdir('ran')")
    _edit_manifest(checkpoint, lambda document: document["settings"].update(stages=stages))
    with pytest.raises(InputError, match=f"asks for code inside .* add --stages {stages}"):
        resume(folder, steps=3)
    assert not (tmp_path / "ran").exists()
