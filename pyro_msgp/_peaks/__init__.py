"""Peaks in a spectrum: their shapes, their chains of jumps, and their estimator."""

from .estimator import MultiscalePeaks

__all__ = ["MultiscalePeaks"]
