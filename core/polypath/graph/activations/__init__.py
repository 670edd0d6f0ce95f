"""The non-linear functions, and the lines that bound them."""
