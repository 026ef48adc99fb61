"""Training data: its files, the cache of their tokens, and the samples that make up each batch."""
