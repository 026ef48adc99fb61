# Megatron-LM with its usual flags. A device's constants are stated for it, and every key's default
# describes it. To make your own framework, write a file with `base:` and the keys that differ.
name: megatron
