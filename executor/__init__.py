"""Runs a plan on torch.distributed, for training and inference."""
