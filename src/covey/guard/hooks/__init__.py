"""Command hooks, as Claude Code defines them: programs that run before and after tool calls."""
