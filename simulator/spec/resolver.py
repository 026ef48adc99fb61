"""From a scenario to a setup: look up its names, fill in its defaults, and check it as a whole."""

from dataclasses import fields, replace

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.schedules import AUTO, canonical_name, stages_per_rank
from pipeloom.simulator.schedules.job_checks import check_jobs
from pipeloom.simulator.schedules.jobs import JobLists
from pipeloom.simulator.schedules.torch_csv import is_csv_name, read_csv_jobs
from pipeloom.simulator.spec.device import Device, load_device
from pipeloom.simulator.spec.framework import Framework, load_framework
from pipeloom.simulator.spec.given_costs import listed_stages, with_backward_halves
from pipeloom.simulator.spec.models.lookup import find_model
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.scenario import GivenCosts, Scenario
from pipeloom.simulator.spec.setup import DEFAULT_SEQ_LEN, DEVICE_KEYS, Setup
from pipeloom.simulator.spec.setup_checks import check_keys_are_read, check_setup

_LONGEST_DEFAULT_SEQ_LEN = 4096


def resolve(
    scenario: Scenario,
    *,
    model: Model | None = None,
    device: Device | None = None,
    framework: Framework | None = None,
    jobs: JobLists | None = None,
) -> Setup:
    """Return the checked setup. A stored plan passes what it holds, so that nothing is fetched."""
    if scenario.mode != "training":  # All that plans, compares or runs training comes through here.
        raise InputError(
            "mode: inference has no training step to plan, compare or run. Use `simulate` "
            "(in Python, simulate_inference), `export --to trace` or `generate`.",
            "mode",
        )
    device = device or load_device(scenario.device)
    model = model or _model(scenario)
    if is_csv_name(scenario.schedule):
        schedule = scenario.schedule
        own_jobs = tuple(map(tuple, jobs or read_csv_jobs(schedule)))
        scenario = _fit_to_jobs(scenario, own_jobs)
    else:
        schedule, own_jobs = canonical_name(scenario.schedule), None
    costs = scenario.costs or (None if model else GivenCosts())
    default_seq_len = min(model.context, _LONGEST_DEFAULT_SEQ_LEN) if model else DEFAULT_SEQ_LEN
    as_given = {field.name: getattr(scenario, field.name, None) for field in fields(Setup)}
    resolved = as_given | {
        "model": model,
        "model_name": scenario.model if isinstance(scenario.model, str) else None,
        "device": device,
        "device_name": scenario.device if isinstance(scenario.device, str) else None,
        "framework": framework or load_framework(scenario.framework),
        "framework_name": scenario.framework if isinstance(scenario.framework, str) else None,
        "costs": costs,
        **{key: getattr(scenario, key) or getattr(device, key) for key in DEVICE_KEYS},
        "schedule": schedule,
        "own_jobs": own_jobs,
        "virtual_stages": _virtual_stages(scenario, schedule),
        "any_placement": schedule == AUTO and scenario.virtual_stages is None,
        "seq_len": scenario.seq_len or default_seq_len,
        "micro_batches": _micro_batches(scenario),
        "dtype": scenario.dtype or device.default_dtype,
        "dtype_given": scenario.dtype is not None,
        "slow_ranks": tuple(sorted(scenario.slow_ranks.items())),
        "slow_links": tuple(sorted(scenario.slow_links.items())),
    }
    setup = Setup(**resolved)  # type: ignore[arg-type]
    check_keys_are_read(setup, costs_written=scenario.costs is not None)
    check_setup(setup)
    # Only now, so that a mistake in backward_ms is not blamed on its halves.
    return replace(setup, costs=with_backward_halves(costs)) if costs else setup


def _model(scenario: Scenario) -> Model | None:
    if isinstance(scenario.model, str):
        return find_model(scenario.model)
    if scenario.model is None:
        return None
    return scenario.model.complete(scenario.seq_len or DEFAULT_SEQ_LEN)


def _virtual_stages(scenario: Scenario, schedule: str) -> int:
    if scenario.virtual_stages is not None:
        return scenario.virtual_stages
    allowed = stages_per_rank(schedule)
    # A list with one entry per stage says how many stages there are.
    listed = listed_stages(scenario.costs)
    for per_stage in (scenario.recompute_layers, scenario.layer_split):
        if isinstance(per_stage, tuple):
            listed = len(per_stage)
    implied, remainder = divmod(listed or 0, scenario.pp)
    return implied if implied in allowed and not remainder else allowed[0]


def _micro_batches(scenario: Scenario) -> int:
    batch = scenario.global_batch_size
    if batch is None:
        return scenario.micro_batches or 4 * scenario.pp
    at_once = scenario.dp * scenario.micro_batch_size
    arithmetic = f"dp {scenario.dp} × micro_batch_size {scenario.micro_batch_size} = {at_once}"
    count, remainder = divmod(batch, at_once)
    if remainder:
        nearest = " or ".join(str(n * at_once) for n in (count, count + 1) if n)
        raise InputError(
            f"global_batch_size {batch} is not a multiple of {arithmetic}. Use {nearest}.",
            "global_batch_size",
        )
    if scenario.micro_batches not in (None, count):
        raise InputError(
            f"global_batch_size {batch} over {arithmetic} makes {count} micro-batches, but "
            f"micro_batches is {scenario.micro_batches}. Give one of the two.",
            "global_batch_size",
        )
    return count


def _fit_to_jobs(scenario: Scenario, jobs: JobLists) -> Scenario:
    """Take the shape from a schedule file, and refuse keys that contradict it."""
    with input_errors(scenario.schedule):
        placement, micro_batches = check_jobs(jobs)
    in_file = {
        "pp": len(jobs),
        "virtual_stages": len(placement) // len(jobs),
        "micro_batches": micro_batches,
    }
    given = scenario.model_dump(include=set(in_file), exclude_unset=True)
    if scenario.global_batch_size is not None:
        given["micro_batches"] = _micro_batches(scenario)
    for key, value in given.items():
        if value != in_file[key]:
            raise InputError(f"{key} is {value}, but {scenario.schedule} has {in_file[key]}.", key)
    return scenario.replace(**in_file)
