# PaddlePaddle 3, for the export and `search --for`. No measured run stands behind it, so it is
# priced as Megatron is.
name: paddle
title: Paddle

runtime: paddle
schedules: [FThenB, 1F1B]
