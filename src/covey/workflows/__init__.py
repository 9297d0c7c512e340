"""Workflows: what all patterns share, such as steps, conditions, fallbacks and diagrams."""
