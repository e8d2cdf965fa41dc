"""Serial compiled microkernels over tiles. No other package does arithmetic on tensors."""
