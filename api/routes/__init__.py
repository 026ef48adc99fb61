"""The routes. Each reads its input, hands the work to a worker or the store, and responds."""
