# Pipeloom's own executor, with its built-in transformer.
name: pipeloom
title: Pipeloom

tp_pairing: any
gradient_scratch: false       # The matmul adds into the gradient.
overlaps_weight_gather: true
keeps_weight_shard: true
fused: [activation, loss, norms, residual]
assumes_dropout: false
flash_dropout: false          # A fused kernel's masks would change with the layout.
dispatch: per_expert
attention_kernel: portable
