"""Data parallelism and ZeRO: the reduction of gradients, and the gather of weights."""
