"""The second of two steps: deciding a Problem with a chain of stages."""
