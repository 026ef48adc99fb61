"""What was asked: a scenario, with its model, device and mesh, resolved and checked."""
