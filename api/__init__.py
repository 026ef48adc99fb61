"""The service behind `pipeloom serve`. Its routes are public; its modules are not."""
