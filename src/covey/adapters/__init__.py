"""Agents from other frameworks, protocols and services. Each name is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey.adapters.base import Adapter, Pause, Question
    from covey.adapters.computer.browser import BrowserAgent
    from covey.adapters.computer.desktop import ComputerAgent, Screen
    from covey.adapters.declared import A2AAgent, CommandAgent, HttpAgent, McpAgent
    from covey.adapters.job import Job
    from covey.adapters.services.assistants import OpenAIAssistant
    from covey.adapters.services.codex import CodexAgent
    from covey.adapters.services.copilot import CopilotAgent
    from covey.adapters.services.nemoclaw import NemoClawAgent
    from covey.adapters.services.openclaw import OpenClawAdapter, as_skill
    from covey.adapters.services.vertex import VertexAgent

__all__ = [
    "A2AAgent",
    "Adapter",
    "BrowserAgent",
    "CodexAgent",
    "CommandAgent",
    "ComputerAgent",
    "CopilotAgent",
    "HttpAgent",
    "Job",
    "McpAgent",
    "NemoClawAgent",
    "OpenAIAssistant",
    "OpenClawAdapter",
    "Pause",
    "Question",
    "Screen",
    "VertexAgent",
    "as_skill",
]

_MODULES = {
    "A2AAgent": "declared",
    "Adapter": "base",
    "CodexAgent": "services.codex",
    "CommandAgent": "declared",
    "CopilotAgent": "services.copilot",
    "HttpAgent": "declared",
    "BrowserAgent": "computer.browser",
    "ComputerAgent": "computer.desktop",
    "Job": "job",
    "McpAgent": "declared",
    "NemoClawAgent": "services.nemoclaw",
    "OpenAIAssistant": "services.assistants",
    "OpenClawAdapter": "services.openclaw",
    "Pause": "base",
    "Question": "base",
    "Screen": "computer.desktop",
    "VertexAgent": "services.vertex",
    "as_skill": "services.openclaw",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'covey.adapters' has no attribute {name!r}")
        return getattr(import_module(f"covey.adapters.{_MODULES[name]}"), name)
