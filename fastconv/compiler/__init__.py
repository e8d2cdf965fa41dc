"""From a graph to a scheduled program of microkernel calls. pipeline.py lists the passes."""
