"""Explains a real run from its folder or its traces."""

from pipeloom.simulator.analysis.report import Analysis
from pipeloom.simulator.analysis.sources import analyze, analyze_uploads

__all__ = ["Analysis", "analyze", "analyze_uploads"]
