"""Model architectures: presets, Hugging Face configs and inline descriptions."""
