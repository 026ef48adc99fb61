"""A run's checked options with every default filled in: all that a rank needs to know."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pipeloom.executor.checkpoints.checkpoint import Checkpoint
from pipeloom.executor.checkpoints.shards import ParameterShard
from pipeloom.executor.checkpoints.train_state import Progress, TrainingSettings
from pipeloom.executor.data.batches import Dataset
from pipeloom.executor.training.run_data import RunData
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.mesh import Mesh
from pipeloom.simulator.spec.run_options import RunOptions

if TYPE_CHECKING:
    from pipeloom.executor.models.hf.model import TransformersModel


@dataclass(frozen=True)
class RunConfig:
    plan: Plan
    options: RunOptions
    settings: TrainingSettings
    start: Progress
    last_step: int
    data: RunData = field(default_factory=RunData)
    checkpoint: Checkpoint | None = None
    notes: tuple[str, ...] = ()
    transformers: "TransformersModel | None" = None  # In place of the built-in model.

    @property
    def tokens(self) -> Dataset | None:
        """The training data. None where a user's stages bring their own."""
        return self.data.train

    @property
    def mesh(self) -> Mesh:
        """A rehearsal runs one pipeline, since the others would only repeat its sleeps."""
        setup = self.plan.setup
        return Mesh([("pp", setup.pp)]) if self.options.rehearse else setup.mesh

    @property
    def ranks(self) -> int:
        return self.mesh.size()

    @property
    def steps(self) -> range:
        return range(self.start.step + 1, self.last_step + 1)

    @property
    def timed_steps(self) -> range:
        """The first step finds the shapes and warms the links, and the second still allocates."""
        count = len(self.steps)
        return self.steps[2 if count > 5 else 1 if count > 1 else 0 :]

    @property
    def folder(self) -> RunFolder | None:
        return RunFolder(self.options.folder) if self.options.folder else None

    @property
    def saves(self) -> bool:
        """Whether the run writes checkpoints."""
        options = self.options
        return bool(options.kind == "training" and options.folder and not options.no_save)

    @property
    def saves_frozen(self) -> bool:
        """LoRA's frozen weights are read from the model again."""
        return not self.plan.setup.lora_rank

    def saved(self, shards: Iterable[ParameterShard]) -> list[ParameterShard]:
        """Return the shards that a checkpoint holds."""
        return [shard for shard in shards if self.saves_frozen or not shard.is_frozen]

    @property
    def continues_in_place(self) -> bool:
        folder, resume = self.options.folder, self.options.resume
        return bool(folder and resume and folder.resolve() == resume.expanduser().resolve())
