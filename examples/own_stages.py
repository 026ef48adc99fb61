"""Trains a model of your own from the command line: a residual MLP that learns a regression.

    pipeloom run --stages examples/own_stages.py:describe --pp 2 --schedule ZBH1 --verify

`describe` gets the plan and the mesh, and returns how to build each stage, the loss, and the data.
"""

from collections import OrderedDict

import torch
from torch import nn
from torch.utils.data import TensorDataset

from pipeloom.executor import parallelize

BLOCKS, WIDTH, SAMPLES = 8, 64, 512


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        torch.manual_seed(number)  # The same start, whichever stage holds this block.
        self.norm = nn.LayerNorm(WIDTH)
        self.up_proj = nn.Linear(WIDTH, 4 * WIDTH)
        self.down_proj = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down_proj(self.up_proj(self.norm(x)).relu())


def describe(plan, mesh):
    def build_stage(index):
        stages = len(plan.stages)
        numbers = range(index * BLOCKS // stages, (index + 1) * BLOCKS // stages)
        # Names that are unique in the whole model let a checkpoint resume on another split.
        stage = nn.Sequential(OrderedDict((f"block{number}", Block(number)) for number in numbers))
        return parallelize(stage, mesh) if plan.scenario.tp > 1 and numbers else stage

    inputs = torch.randn(SAMPLES, 16, WIDTH, generator=torch.Generator().manual_seed(0))
    return {
        "build_stage": build_stage,
        "loss_fn": nn.functional.mse_loss,
        "dataset": TensorDataset(inputs, inputs.sin()),
    }
