"""Readers of binary arrays: IDX, npy, npz and CIFAR's batches."""
