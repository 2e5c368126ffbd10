"""Holds a backend to the contract, on one case at a time."""

from foveal.check.case import Case
from foveal.check.judge import ConformanceError, verify

__all__ = ["Case", "ConformanceError", "verify"]
