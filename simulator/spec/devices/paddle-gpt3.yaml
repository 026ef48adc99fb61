# PaddlePaddle's handwritten op costs for GPT-3 6.7B at tp 2 and pp 4, with sequences of 1024,
# micro-batches of 1 and plain attention. Paddle states no unit; they are read as microseconds.
#
# Paddle's ops are finer than ours, so an entry is the sum of those in its comment. An entry
# without a shape holds for every shape, so this table suits no other model or layout.
name: paddle-gpt3
base: a100-80gb               # Prices what the map lacks: up_proj, the embedding and the head.
typical_error: 0.3

ops:
  # Forward. A projection's shape is [batch, sequence, inputs, outputs].
  - {op: attention_norm, us: 55}                                   # layer_norm
  - {op: qkv_proj, shape: [1, 1024, 4096, 6144], us: 399}          # matmul_v2
  # The bias's elementwise_add 40, split 76, three transpose2 of 40, scale 20, matmul_v2 112.
  - {op: attention_scores, shape: [1, 1024, 16, 16, 128], us: 368}
  # scale 90, fused_softmax_mask_upper_triangle 94.
  - {op: softmax, shape: [1, 16, 1024, 1024], us: 184}
  - {op: attention_dropout, us: 160}                               # dropout
  - {op: attention_values, shape: [1, 1024, 16, 16, 128], us: 135} # matmul_v2 95, transpose2 40
  - {op: out_proj, shape: [1, 1024, 2048, 4096], us: 244}          # matmul_v2
  - {op: attention_residual, us: 240}                              # add 40, dropout 160, add 40
  - {op: mlp_norm, us: 55}
  - {op: activation, us: 220}                                      # elementwise_add 40, gelu 180
  # Paddle looks a matmul up by its output alone, so this costs what out_proj does.
  - {op: down_proj, shape: [1, 1024, 8192, 4096], us: 244}
  - {op: mlp_residual, us: 240}
  - {op: final_norm, us: 55}

  # The map lists an all-reduce at 0, and Paddle's overlap pass takes every one to last 400.
  - {op: all_reduce, us: 400}

  # Backward. The map has none, so each op costs what its forward does, with matmuls doubled.
  - {op: attention_norm_grad, us: 55}
  - {op: qkv_proj_grad, shape: [1, 1024, 4096, 6144], us: 399}
  - {op: qkv_proj_weight_grad, shape: [1, 1024, 4096, 6144], us: 399}
  - {op: attention_scores_grad, shape: [1, 1024, 16, 16, 128], us: 480}
  - {op: softmax_grad, shape: [1, 16, 1024, 1024], us: 184}
  - {op: attention_dropout_grad, us: 160}
  - {op: attention_values_grad, shape: [1, 1024, 16, 16, 128], us: 230}
  - {op: out_proj_grad, shape: [1, 1024, 2048, 4096], us: 244}
  - {op: out_proj_weight_grad, shape: [1, 1024, 2048, 4096], us: 244}
  - {op: attention_residual_grad, us: 240}
  - {op: mlp_norm_grad, us: 55}
  - {op: activation_grad, us: 220}
  - {op: down_proj_grad, shape: [1, 1024, 8192, 4096], us: 244}
  - {op: down_proj_weight_grad, shape: [1, 1024, 8192, 4096], us: 244}
  - {op: mlp_residual_grad, us: 240}
  - {op: final_norm_grad, us: 55}
