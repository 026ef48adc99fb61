"""The built-in transformer: GPT-2 and Llama-style models, cut into a plan's stages."""

from pipeloom.executor.models.builder import build_stage, build_whole, make_loss, tied_groups
from pipeloom.executor.models.cache import Cache
from pipeloom.executor.models.export import check_exportable, export_model
from pipeloom.executor.models.stage import TransformerStage
from pipeloom.executor.models.tokenizer import Tokenizer, find_tokenizer
from pipeloom.executor.models.weights import check_weights

__all__ = [
    "Cache",
    "Tokenizer",
    "TransformerStage",
    "build_stage",
    "build_whole",
    "check_exportable",
    "check_weights",
    "export_model",
    "find_tokenizer",
    "make_loss",
    "tied_groups",
]
