"""Tools from MCP servers. The SDK is imported only when a server is first used."""

from covey.tools.mcp.servers import McpServers
from covey.tools.mcp.settings import McpServerSettings, OAuthSettings

__all__ = ["McpServerSettings", "McpServers", "OAuthSettings"]
