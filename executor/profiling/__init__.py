"""Measures this machine on a scenario's own ops, and describes it as a device."""
