"""What a rank computes in a step: its micro-batches, their passes through stages, and the loss."""
