"""ZeRO's gather of the weights starts whole, and is awaited piece by piece under the forward."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from pipeloom.executor import Pipeline
from pipeloom.executor.parallel.data import buckets, weight_gather
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import LLAMA, scenario, world_of_pool
from tests.ranks import run_on_ranks
from tests.toy_stages import OneProcess, batch, mlp, plan_of, squared_error


@contextmanager
def logging_gathers(log):
    """Log the start of each gather and the wait for it, with the gather's number."""
    all_gather = weight_gather.all_gather_single

    def spy(*args, **kwargs):
        number, work = sum(event == "start" for event, _ in log), all_gather(*args, **kwargs)
        log.append(("start", number))
        return SimpleNamespace(wait=lambda: (log.append(("wait", number)), work.wait()))

    with mock.patch.object(weight_gather, "all_gather_single", spy):
        yield


def _own_stages(plan):
    pipeline = Pipeline(plan, mlp, squared_error, shard_gradients=True)
    whole, data, log = OneProcess(plan, mlp), batch(3), []
    for index, stage in pipeline.stages.items():
        stage.register_forward_pre_hook(lambda *_, index=index: log.append(("forward", index)))

    def update(**options):
        del log[:]
        for parameter in pipeline.parameters():
            parameter.detach()[pipeline.owned_rows(parameter)] += 0.1
        for stage in whole.stages:
            for parameter in stage.parameters():
                parameter.detach().add_(0.1)
        pipeline.gather_parameters(**options)

    started, one_by_one = [("start", 0), ("start", 1)], [("start", 0), ("wait", 0), ("start", 1)]
    with logging_gathers(log):
        update()
        assert log == [*one_by_one, ("wait", 1)]
        for use in (pipeline.step, pipeline.evaluate):
            update(wait=False)
            assert log == started
            torch.testing.assert_close(use(*data), squared_error(whole(data[0]), data[1]))
            assert log == [*started, ("wait", 0), ("forward", 0), ("wait", 1), ("forward", 1)]
        update(wait=False)
        torch.testing.assert_close(pipeline.stages[1].state_dict(), whole.stages[1].state_dict())
        update(wait=False)
        pipeline.wait_for_parameters()
    expected = [parameter for stage in whole.stages for parameter in stage.parameters()]
    torch.testing.assert_close(pipeline.parameters(), expected)


def test_each_stage_waits_for_its_own_weights_and_the_default_waits_for_all():
    run_on_ranks(2, _own_stages, plan_of(dp=2, micro_batches=1, schedule="ZBV", zero=1))


def _built_in(run):
    """Return the events of the first update, of the second step, and of saving after it."""
    log, phases = [], []
    with mock.patch.object(buckets, "BUCKET_BYTES", 1), logging_gathers(log):
        trainer = Trainer(world_of_pool(), run)
        attend = torch.nn.functional.scaled_dot_product_attention

        def spy(*args, **kwargs):
            log.append(("attention", None))
            return attend(*args, **kwargs)

        for phase in (
            lambda: trainer.step(1),
            lambda: trainer._add_gradients(1.0),
            lambda: (trainer.optimizer.step(0.1), trainer.optimizer.weights()),
        ):
            del log[:]
            with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", spy):
                phase()
            phases.append(log[:])
    return phases, len(trainer.pipeline.parameters())


def test_the_built_in_model_waits_for_one_layer_at_a_time_unless_dp_overlap_is_off():
    keys = {"dp": 2, "zero": 1, "micro_batches": 1, "global_batch_size": 2, "flash_attention": True}
    run = resolve_run(scenario(LLAMA, **keys), RunOptions(steps=3))
    ((update, forward, saving), count), _ = run_on_ranks(2, _built_in, run)
    starts, waits = ([(event, number) for number in range(count)] for event in ("start", "wait"))
    assert [entry for entry in update if entry[0] != "attention"] == starts
    assert [entry for entry in forward if entry[0] != "attention"] == waits
    between_layers = "".join(event[0] for event, _ in forward).split("a")
    assert len(between_layers) == LLAMA["layers"] + 1 and all(between_layers)
    assert saving == starts + waits

    run = resolve_run(scenario(LLAMA, dp_overlap=False, **keys), RunOptions(steps=3))
    ((update, forward, _), _), _ = run_on_ranks(2, _built_in, run)
    assert update[-1] == waits[-1] and not set(forward) & set(waits)
