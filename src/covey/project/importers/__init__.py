"""Reads the files of Claude Code, GitHub Copilot and agent-orchestration-system."""
