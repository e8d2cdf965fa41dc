"""Stratified splits, and the record of the samples that a model has seen."""
