"""Runs a call with flat options on torch tensors or NumPy arrays: its results, stream, workspace and torch op."""
