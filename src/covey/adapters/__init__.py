"""Agents from other frameworks, protocols and services. Each name is imported on first use."""

from typing import TYPE_CHECKING

from covey.system.lazy import export_lazily

if TYPE_CHECKING:
    from covey.adapters.base import Adapter as Adapter, Pause as Pause, Question as Question
    from covey.adapters.computer.browser import BrowserAgent as BrowserAgent
    from covey.adapters.computer.desktop import ComputerAgent as ComputerAgent, Screen as Screen
    from covey.adapters.declared import (
        A2AAgent as A2AAgent,
        CommandAgent as CommandAgent,
        HttpAgent as HttpAgent,
        McpAgent as McpAgent,
    )
    from covey.adapters.job import Job as Job
    from covey.adapters.services.assistants import OpenAIAssistant as OpenAIAssistant
    from covey.adapters.services.codex import CodexAgent as CodexAgent
    from covey.adapters.services.copilot import CopilotAgent as CopilotAgent
    from covey.adapters.services.nemoclaw import NemoClawAgent as NemoClawAgent
    from covey.adapters.services.openclaw import (
        OpenClawAdapter as OpenClawAdapter,
        as_skill as as_skill,
    )
    from covey.adapters.services.vertex import VertexAgent as VertexAgent
else:  # Hidden from type checkers, which would accept any name beside a `__getattr__`.
    export_lazily(
        globals(),
        {
            "base": "Adapter Pause Question",
            "computer.browser": "BrowserAgent",
            "computer.desktop": "ComputerAgent Screen",
            "declared": "A2AAgent CommandAgent HttpAgent McpAgent",
            "job": "Job",
            "services.assistants": "OpenAIAssistant",
            "services.codex": "CodexAgent",
            "services.copilot": "CopilotAgent",
            "services.nemoclaw": "NemoClawAgent",
            "services.openclaw": "OpenClawAdapter as_skill",
            "services.vertex": "VertexAgent",
        },
    )
