"""Attention without a mask in memory, for packed samples and for context parallelism."""
