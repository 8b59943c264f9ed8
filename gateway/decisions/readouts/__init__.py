"""The ways to read probabilities from a model, each behind `base.Readout`."""
