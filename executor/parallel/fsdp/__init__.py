"""FSDP: parameters that `fully_shard` spreads over their replicas, gathered a block at a time."""
