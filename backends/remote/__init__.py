"""Engines in other processes: a thin adapter for each, and what they all share."""
