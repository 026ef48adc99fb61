"""Sums gradients over data-parallel replicas, tensor-parallel peers and tied copies."""
