"""From a scenario to a plan: layer splits, job orders, overlapped pairs and lowering."""
