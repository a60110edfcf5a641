"""Tensor-, sequence- and context-parallel transformer layers."""
