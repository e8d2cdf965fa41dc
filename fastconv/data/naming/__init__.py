"""Heuristics that infer the role of a file, a directory, an array or a column from its name."""
