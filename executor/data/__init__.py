"""Training data: token datasets, and the samples that make up each batch."""
