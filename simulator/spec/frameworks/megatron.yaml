# Megatron-LM with its usual flags. A device's constants are stated for it, and every cost's default
# describes it. To make your own framework, write a file with `base:` and the keys that differ.
name: megatron
title: Megatron

runtime: megatron
schedules: [1F1B, Interleaved1F1B]
