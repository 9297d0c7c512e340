"""Finds an object's adapter from the names of its classes, without importing any framework."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pkgutil import resolve_name

from covey.adapters.base import Adapter, BuiltIn

ENTRY_POINTS = "covey.adapters"


@dataclass(frozen=True, slots=True)
class AdapterEntry:
    name: str
    location: str
    """`module:Class`, within this package."""
    classes: str
    """The classes that the adapter runs, each as `top_package.Name` or `full.module.Name`."""
    parts: str = ""
    """Classes that are usually part of an agent, and so are not picked up from project files."""
    aliases: str = ""
    takes_names: bool = False
    is_remote: bool = False
    changes_files: bool = False
    composite: bool = False
    """The adapter's effects all happen in child steps, so the call itself is never in doubt."""


# The first match wins, so a framework is listed before any framework that it builds on.
ENTRIES: tuple[AdapterEntry, ...] = (
    # Frameworks whose agents can pause, and LangChain.
    AdapterEntry(
        "langgraph",
        "frameworks.langgraph:LangGraphAdapter",
        "langgraph.Pregel",
        aliases="lc langchain",
    ),
    AdapterEntry(
        "langchain",
        "frameworks.langchain:LangChainAdapter",
        "langchain_core.Runnable",
        parts="langchain_core.BaseLanguageModel langchain_core._ChatModelBinding "
        "langchain_core.BasePromptTemplate langchain_core.BaseLLMOutputParser "
        "langchain_core.BaseTool langchain_core.BaseRetriever langgraph.RunnableCallable",
        aliases="lc",
    ),
    AdapterEntry(
        "pydantic_ai", "frameworks.pydantic_ai:PydanticAIAdapter", "pydantic_ai.AbstractAgent"
    ),
    # Matched by full module: classes in a project's own `agents/` have the same top package.
    AdapterEntry(
        "openai_agents",
        "frameworks.openai_agents:OpenAIAgentsAdapter",
        "agents.agent.AgentBase",
        parts="agents.RealtimeAgent",
    ),
    # Other frameworks.
    AdapterEntry(
        "autogen",
        "frameworks.autogen:AutoGenAdapter",
        "autogen_agentchat.ChatAgent autogen_agentchat.Team",
    ),
    AdapterEntry(
        "llama_index",
        "frameworks.llama_index:LlamaIndexAdapter",
        "workflows.Workflow llama_index.BaseQueryEngine llama_index.BaseChatEngine",
        aliases="llamaindex",
    ),
    AdapterEntry(
        "haystack", "frameworks.haystack:HaystackAdapter", "haystack.Agent haystack.Pipeline"
    ),
    AdapterEntry("dspy", "frameworks.dspy:DSPyAdapter", "dspy.Module"),
    AdapterEntry("agno", "frameworks.agno:AgnoAdapter", "agno.Agent agno.Team agno.Workflow"),
    AdapterEntry(
        "smolagents", "frameworks.smolagents:SmolagentsAdapter", "smolagents.MultiStepAgent"
    ),
    AdapterEntry("adk", "frameworks.adk:ADKAdapter", "google.BaseAgent google.Workflow google.App"),
    AdapterEntry(
        "agent_framework",
        "frameworks.agent_framework:AgentFrameworkAdapter",
        "agent_framework.BaseAgent agent_framework.Workflow",
        parts="agent_framework.Workflow agent_framework.WorkflowAgent",
    ),
    # Frameworks that require older versions of covey's own dependencies.
    AdapterEntry(
        "crewai",
        "frameworks.crewai:CrewAIAdapter",
        "crewai.Crew crewai.Agent crewai.Flow",
        aliases="crew",
    ),
    AdapterEntry("strands", "frameworks.strands:StrandsAdapter", "strands.Agent"),
    AdapterEntry(
        "semantic_kernel",
        "frameworks.semantic_kernel:SemanticKernelAdapter",
        "semantic_kernel.Agent",
        aliases="sk",
    ),
    # Protocols and programs.
    AdapterEntry("http", "protocols.http:HttpAdapter", "covey.HttpAgent", is_remote=True),
    AdapterEntry("command", "protocols.command:CommandAdapter", "covey.CommandAgent"),
    AdapterEntry(
        "mcp", "protocols.mcp:McpAdapter", "covey.McpAgent", takes_names=True, composite=True
    ),
    AdapterEntry("a2a", "protocols.a2a:A2AAdapter", "covey.A2AAgent", is_remote=True),
    AdapterEntry(
        "nemoclaw", "services.nemoclaw:NemoClawAdapter", "covey.NemoClawAgent", is_remote=True
    ),
    # Services.
    AdapterEntry(
        "assistants",
        "services.assistants:AssistantsAdapter",
        "covey.OpenAIAssistant",
        is_remote=True,
    ),
    AdapterEntry("vertex", "services.vertex:VertexAdapter", "covey.VertexAgent", is_remote=True),
    AdapterEntry(
        "claude",
        "services.claude:ClaudeAdapter",
        "claude_agent_sdk.ClaudeAgentOptions",
        changes_files=True,
    ),
    AdapterEntry("codex", "services.codex:CodexAdapter", "covey.CodexAgent", changes_files=True),
    AdapterEntry(
        "copilot", "services.copilot:CopilotAdapter", "covey.CopilotAgent", changes_files=True
    ),
)
BUILT_IN = {entry.name: entry for entry in ENTRIES}

Factory = Callable[[], Adapter]
_unclaimed_probes: dict[Factory, Adapter] = {}


def adapter_for(target: object) -> str | None:
    """The name of a built-in or an installed adapter that runs `target`."""
    if isinstance(target, type):
        return None
    if entry := _entry_for(type(target)):
        return entry.name
    for package in _packages(type(target)):
        # A third-party adapter is loaded only for objects of the package it is named after.
        if (factory := installed().get(package)) and _probe(factory).recognises(target):
            return package
    return None


def is_part(target: object) -> bool:
    entry = _entry_for(type(target))
    return entry is not None and not _classes(type(target)).isdisjoint(entry.parts.split())


def description_of(target: object) -> str:
    """The object's description, under whichever attribute its framework uses."""
    found = (getattr(target, key, None) for key in ("description", "handoff_description", "goal"))
    return " ".join(next((each for each in found if each and isinstance(each, str)), "").split())


def built_in(name: str) -> type[BuiltIn]:
    kind: type[BuiltIn] = resolve_name(f"covey.adapters.{BUILT_IN[name].location}")
    return kind


@cache
def installed() -> dict[str, Factory]:
    """Third-party adapters, by name. An adapter is imported only when its factory is called."""
    from importlib.metadata import entry_points

    return {
        each.name: partial(_instantiate, each.load) for each in entry_points(group=ENTRY_POINTS)
    }


def _instantiate(load: Callable[[], Factory]) -> Adapter:
    return load()()


@cache
def _probe(factory: Factory) -> Adapter:
    _unclaimed_probes[factory] = factory()
    return _unclaimed_probes[factory]


def from_entry_point(name: str) -> Adapter:
    """Build a third-party adapter, or take the instance that `adapter_for` has already built."""
    factory = installed()[name]
    return _unclaimed_probes.pop(factory, None) or factory()


def _entry_for(kind: type) -> AdapterEntry | None:
    classes = _classes(kind)
    return next((each for each in ENTRIES if not classes.isdisjoint(each.classes.split())), None)


def _classes(kind: type) -> set[str]:
    return {
        f"{location}.{each.__name__}"
        for each in kind.__mro__
        for location in (_package(each), each.__module__)
    }


def _packages(kind: type) -> list[str]:
    packages = dict.fromkeys(map(_package, kind.__mro__))
    return [each for each in packages if each not in sys.stdlib_module_names and each != "covey"]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]
