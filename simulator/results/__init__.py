"""Results made from a timeline: figures, comparisons, remedies and run folders."""
