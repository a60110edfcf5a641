"""Many documents in one row, kept apart."""
