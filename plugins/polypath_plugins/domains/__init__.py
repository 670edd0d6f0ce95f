"""Domains, which bound a network over a region without splitting it."""
