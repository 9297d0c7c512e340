"""Adapters for agents behind HTTP, A2A, MCP or a command line."""
