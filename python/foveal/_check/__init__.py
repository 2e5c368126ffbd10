"""Holds a backend to the contract, on one case at a time."""

from foveal._check.case import Case
from foveal._check.judge import ConformanceError, verify

__all__ = ["Case", "ConformanceError", "verify"]
