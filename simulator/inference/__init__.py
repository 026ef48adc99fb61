"""Prices `mode: inference`: a batch of prompts, then their new tokens one at a time."""
