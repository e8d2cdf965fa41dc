"""Benchmarks of fastconv against its peers. Run `python -m bench --help`."""
