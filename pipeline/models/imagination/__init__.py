"""Imagination: a learned environment model, and the encoder of its rollouts."""
