"""Stages that hand a problem to LP, MILP or rational arithmetic."""
