"""PyTorch modules in and out. PyTorch only captures the graph and holds the weights."""
