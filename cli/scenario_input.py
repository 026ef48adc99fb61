"""A command's input: a scenario or plan file, scenario flags, or both."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeloom.cli.output import add_input_notes
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.formats.scenario_file import ONLY_MEGATRON, load_file
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.planner import make_plan
from pipeloom.simulator.spec.run_options import flag_of
from pipeloom.simulator.spec.scenario import Scenario


@dataclass(frozen=True)
class ScenarioInput:
    file: Path | None
    flags: dict[str, Any]  # Scenario keys that were given as flags.
    approximate: bool = False
    vocab_size: int | None = None
    any_gpus: bool = False  # The command chooses the GPU count, in place of an imported file's.
    keeps_framework: bool = True  # Whether an imported file says whose software is priced.

    @cached_property
    def content(self) -> Scenario | Plan:
        """The saved plan as it is, or the scenario with the flags applied."""
        given = Scenario(**self.flags)  # A bad flag is not the file's fault.
        if self.file is None:
            if self.vocab_size:
                raise InputError(ONLY_MEGATRON, "vocab_size")
            return given
        options = ImportOptions(
            self.approximate,
            self.flags,
            self.any_gpus,
            vocab_size=self.vocab_size,
            keeps_framework=self.keeps_framework,
        )
        content, notes = load_file(self.file, options)
        add_input_notes(notes)
        return content

    def for_search(self, any_gpus: bool, runs_on: str | None) -> "ScenarioInput":
        """Let a search's own options override an imported file's GPU count and software."""
        return replace(self, any_gpus=any_gpus, keeps_framework=runs_on in (None, "megatron"))

    def scenario(self) -> Scenario:
        """Return the file's scenario, or its plan's, with the flags applied."""
        content = self.content
        return content.scenario.replace(**self.flags) if isinstance(content, Plan) else content

    @property
    def is_inference(self) -> bool:
        return not isinstance(self.content, Plan) and self.scenario().mode == "inference"

    def plan_or_scenario(self) -> Plan | Scenario:
        """Return the saved plan, or else the scenario with the flags applied."""
        return self.plan() if isinstance(self.content, Plan) else self.scenario()

    def plan(self) -> Plan:
        """Return the saved plan, or make the scenario's."""
        if not isinstance(self.content, Plan):
            return make_plan(self.scenario())
        for key in self.flags:
            raise InputError(
                f"{self.file} is a finished plan, so {key} cannot change. To make another from "
                f"its scenario: pipeloom plan {self.file} {flag_of(key)} ... -o FILE",
                key,
            )
        return self.content
