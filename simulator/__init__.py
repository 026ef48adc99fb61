"""Prices pipeline schedules without running them."""
