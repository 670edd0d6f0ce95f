"""Model files, and their lowering to a graph."""
