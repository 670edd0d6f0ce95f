"""The first of two steps: from a query and its models to a Problem."""
