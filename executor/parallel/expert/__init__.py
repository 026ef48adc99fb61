"""Expert parallelism: who holds which experts, how rows reach them, and their grouped matmuls."""
