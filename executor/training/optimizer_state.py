"""The optimizer's weights and Adam state, under the keys that a checkpoint gives them."""

from pipeloom.executor.checkpoints.checkpoint import Checkpoint, keyed_tensors, load_tensors
from pipeloom.executor.checkpoints.shards import ShardedTensor, whole_shard
from pipeloom.executor.training.optimizer import Optimizer


def training_state(optimizer: Optimizer) -> dict[str, ShardedTensor]:
    states = optimizer.states
    updates = ((whole_shard(state.shard.name, state.updates), state.updates) for state in states)
    weights = (own for own in optimizer.weights() if optimizer.saves_frozen or not own[0].is_frozen)
    return (
        keyed_tensors("weights", weights)
        | keyed_tensors("exp_avg", ((state.shard, state.exp_avg) for state in states))
        | keyed_tensors("exp_avg_sq", ((state.shard, state.exp_avg_sq) for state in states))
        | keyed_tensors("updates", ((shard, shard.rows_of(count)) for shard, count in updates))
    )


def load_training_state(checkpoint: Checkpoint, optimizer: Optimizer) -> None:
    """Read this rank's weights and Adam state. Under ZeRO, that is only its own rows."""
    load_tensors(checkpoint, training_state(optimizer))
    optimizer.round_masters()
