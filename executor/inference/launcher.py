"""Launches the ranks of `pipeloom generate`, and waits for their tokens."""

from collections.abc import Callable

from pipeloom.executor.inference.pipeline import Generation, InferencePipeline
from pipeloom.executor.inference.resolver import GenerateConfig
from pipeloom.executor.launch import World, launch
from pipeloom.executor.launch.local_device import is_cpu


def launch_generation(
    config: GenerateConfig, on_token: Callable[[int, int], None]
) -> tuple[Generation, str] | None:
    """Return the result and the backend, or None on torchrun's ranks other than 0."""
    setup = config.plan.setup
    return launch(
        _generate_on_rank,
        (config,),
        mesh=setup.mesh,
        timeout_s=config.options.timeout,
        cpu_only=is_cpu(setup.device),
        on_event=lambda event: on_token(*event),
    )


def _generate_on_rank(world: World, config: GenerateConfig) -> tuple[Generation, str]:
    options = config.options
    world.begin_phase("loading the model", open_ended=True)
    pipeline = InferencePipeline(
        config.plan,
        checkpoint=options.checkpoint,
        device=world.device,
        seed=options.sampling.seed,
        timeout_s=world.group_timeout_s,
    )
    world.activity = lambda: pipeline.activity
    world.begin_phase("generating")
    generation = pipeline.generate(
        config.prompts,
        config.max_new_tokens,
        **dict(options.sampling),
        end_tokens=config.end_tokens,
        on_token=(lambda *event: world.report(event)) if options.stream else None,
    )
    return generation, str(world.backend)
