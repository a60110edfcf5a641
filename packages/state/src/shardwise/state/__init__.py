"""Where ranks and parameters sit, and what follows from it."""
