"""What needs the live model: observations during training, preflight and probes."""
