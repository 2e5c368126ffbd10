"""Runs a call with flat options on the arrays of any library: its results, stream, workspace and torch op."""
