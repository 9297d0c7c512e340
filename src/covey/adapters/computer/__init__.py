"""Agents that use a browser or a desktop."""
