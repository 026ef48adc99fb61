"""The built-in model's mixture of experts: its router, its steps, and the balancing loss."""
