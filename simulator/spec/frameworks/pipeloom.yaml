# Pipeloom's own executor, with its built-in transformer.
name: pipeloom

gradient_scratch: false       # The matmul adds into the gradient.
overlaps_weight_gather: true
