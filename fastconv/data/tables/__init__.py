"""Readers of text tables and of .ts series files. `reader.read_table` is the entry point."""
