"""`Pipeline` and its interpreter: runs a rank's program, and records it."""
