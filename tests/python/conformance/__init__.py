"""Holds a backend to the contract, on one case at a time."""

from conformance.case import Case
from conformance.judge import ConformanceError, verify

__all__ = ["Case", "ConformanceError", "verify"]
