"""Whole runs on chat data, against `transformers` in one process."""

import pytest
import torch

from pipeloom.executor.data.batches import sample_index
from pipeloom.simulator import InputError
from pipeloom.simulator.results.run_folder import RunFolder
from tests.executor.data.chat_model import conversation, labelled, mean_loss, write_chats
from tests.executor.data.datasets import resolved
from tests.executor.training.runs import STAGES, execute, resume, scenario


def _reference(folder, *groups):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    samples = ([labelled(tokenizer, conversation(n)) for n in numbers] for numbers in groups)
    return transformers.AutoModelForCausalLM.from_pretrained(folder), *samples


def _train(model, batches, held_out):
    """Return each step's loss, gradient norm and validation loss."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.7, 0.8), weight_decay=0)
    figures = []
    for batch in batches:
        loss = mean_loss(model, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        figures.append((loss.item(), norm.item(), mean_loss(model, held_out).item()))
    return zip(*figures)


def _flags(tmp_path, train, val):
    files = {
        "data": write_chats(tmp_path / "a", train),
        "val_data": write_chats(tmp_path / "b", val),
    }
    return files | {"lr": 0.01, "betas": "0.7,0.8", "weight_decay": 0}


def test_losses_and_validation_losses_match_transformers_across_a_resume(chat_model, tmp_path):
    model, samples, held_out = _reference(chat_model, range(11), range(20, 25))
    order = [samples[sample_index(number, 11, 0)] for number in range(20)]
    losses, norms, val = _train(model, [order[at : at + 4] for at in range(0, 20, 4)], held_out)
    layout = scenario(str(chat_model), seq_len=70, pp=2, dp=2, zero=3, schedule="ZBH1")
    flags = _flags(tmp_path, range(11), range(20, 25))
    first = execute(layout, steps=3, val_every=2, out=tmp_path / "run", **flags)
    second = resume(tmp_path / "run", {"pp": 1, "dp": 1, "tp": 2}, steps=5, out=tmp_path / "run")
    assert first["losses"] + second["losses"] == pytest.approx(losses, rel=1e-4)
    assert first["grad_norms"] + second["grad_norms"] == pytest.approx(norms, rel=1e-3)
    validated = first["val_losses"] + second["val_losses"]
    assert validated == [[step, pytest.approx(val[step - 1], rel=1e-4)] for step in (2, 3, 4, 5)]
    metrics, _ = RunFolder(tmp_path / "run").metrics()
    assert [[row["step"], row["val_loss"]] for row in metrics if "val_loss" in row] == validated
    assert not any("earlier run" in note for note in second["notes"])


@pytest.mark.parametrize("keys", [{"pp": 2}, {"cp": 2, "pp": 2}], ids=["pp", "cp"])
def test_packed_steps_match_transformers_on_the_samples_one_by_one(keys, chat_model, tmp_path):
    model, samples, held_out = _reference(chat_model, range(9), range(20, 25))
    losses, norms, val = _train(model, [samples] * 2, held_out)
    flags = _flags(tmp_path, range(9), range(20, 25))
    rows = len(resolved(flags["data"], chat_model, 100, pack=True).tokens)
    layout = scenario(str(chat_model), seq_len=100, global_batch_size=rows, **keys)
    result = execute(layout, steps=2, pack=True, verify=True, **flags)
    assert result["ok"] and rows < 5
    assert result["losses"] == pytest.approx(losses, rel=1e-4)
    assert result["grad_norms"] == pytest.approx(norms, rel=1e-3)
    assert result["val_losses"] == [[2, pytest.approx(val[1], rel=1e-4)]]


def test_validation_leaves_the_training_as_it_was(tmp_path):
    (text := tmp_path / "a.txt").write_text("Some words to validate on. " * 9)
    model = {"layers": 2, "hidden": 16, "heads": 4, "vocab": 256, "dropout": 0.3}
    layout = scenario(model, pp=2, dp=2, zero=1)
    plain = execute(layout, steps=3, data=text)
    validated = execute(layout, steps=3, data=text, val_data=text, val_every=1, val_batches=2)
    assert validated["losses"] == plain["losses"] and plain["val_losses"] == []
    assert len(validated["val_losses"]) == 3 and validated["measured_bubble"] is not None


def test_a_share_of_the_stages_own_dataset_can_be_held_out():
    result = execute(scenario(None, pp=2), stages=f"{STAGES}:sound", steps=2, val_share=0.25)
    [(step, loss)] = result["val_losses"]
    assert step == 2 and 0 < loss != result["losses"][-1]


def test_tensorboard_reads_the_metrics_without_the_steps_that_were_redone(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = RunFolder(tmp_path)
    execute(scenario(), steps=4, checkpoint_every=2, out=tmp_path, tensorboard=True)
    folder.discard(folder.latest_checkpoint())
    resume(tmp_path, steps=5, lr=0.1, out=tmp_path)
    events = EventAccumulator(str(folder.tensorboard)).Reload()
    for key in ("loss", "grad_norm", "lr", "step_ms", "tokens_per_s", "mfu"):
        expected = [(row["step"], pytest.approx(row[key])) for row in folder.metrics()[0]]
        assert [(event.step, event.value) for event in events.Scalars(key)] == expected
    execute(scenario(), steps=1, out=tmp_path, overwrite=True)
    assert not folder.event_files()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"val_every": 2}, "--val-every needs --val-data FILE, or --val-share"),
        ({"val_share": 0.1, "data": None}, "--val-share needs --data"),
        ({"val_share": 0.1, "seq_len": 12}, "too small to hold a share"),
        ({"val_data": "absent.jsonl"}, "absent.jsonl: cannot be read"),
        ({"pack": True}, "--pack needs the samples of JSON Lines"),
    ],
)
def test_data_options_that_would_do_nothing_are_refused(flags, message, tmp_path):
    (tmp_path / "a.txt").write_text("Thirteen byte")
    with pytest.raises(InputError, match=message):
        resolved(**{"data": tmp_path / "a.txt"} | flags)
