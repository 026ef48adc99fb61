"""The plan: its actions, its checker and its file."""
