"""The project's agents over MCP."""
