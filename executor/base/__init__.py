"""Tensors, clocks and compilation on one rank."""
