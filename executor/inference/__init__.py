"""Forward steps and generation on a plan's stages, with a key/value cache."""

from pipeloom.executor.inference.forward import KeyValueCache
from pipeloom.executor.inference.pipeline import Generation, InferencePipeline

__all__ = ["Generation", "InferencePipeline", "KeyValueCache"]
