"""Context parallelism: each peer holds two mirrored pieces of every sequence."""
