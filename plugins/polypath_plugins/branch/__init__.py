"""Branch and bound on inputs and on neurons."""
