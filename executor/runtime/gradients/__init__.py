"""A step's gradients: their sums across ranks, their final scale, and their norm."""
