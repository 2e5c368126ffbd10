"""Types and choices that the commands' flags share."""

import argparse
import math

DTYPES = "bfloat16", "float16", "float32"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it is {text!r}; pass a whole number of at least 1")
    return int(text)


def duration(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"it is {text!r}; pass a finite time of at least 0")
    return float(text)
