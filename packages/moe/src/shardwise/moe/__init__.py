"""A mixture of experts that routes tokens to experts and back."""
