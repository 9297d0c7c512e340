"""Which adapter runs an object, going by the names of its classes. No framework is imported."""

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
    home: str
    """`module:Class`, within this package."""
    classes: str
    """Those that it runs, each as its top package, or its whole module, and its name."""
    parts: str = ""
    """Those among them that are usually a part of an agent, and so are not picked up from files."""
    aliases: str = ""
    takes_names: bool = False
    composite: bool = False
    """It has effects only through steps of its own, so its call is never in doubt itself."""


# The first that fits wins, so a framework comes before one that it builds on.
ENTRIES: tuple[AdapterEntry, ...] = (
    # Frameworks whose agents can pause, and LangChain.
    AdapterEntry(
        "langgraph", "frameworks.langgraph:LangGraph", "langgraph.Pregel", aliases="lc langchain"
    ),
    AdapterEntry(
        "langchain",
        "frameworks.langchain:LangChain",
        "langchain_core.Runnable",
        parts="langchain_core.BaseLanguageModel langchain_core._ChatModelBinding "
        "langchain_core.BasePromptTemplate langchain_core.BaseLLMOutputParser "
        "langchain_core.BaseTool langchain_core.BaseRetriever langgraph.RunnableCallable",
        aliases="lc",
    ),
    AdapterEntry("pydantic_ai", "frameworks.pydantic_ai:PydanticAI", "pydantic_ai.AbstractAgent"),
    # With its module, since the classes of a project's own `agents/` have the same top package.
    AdapterEntry(
        "openai_agents",
        "frameworks.openai_agents:OpenAIAgents",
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
    # Frameworks that hold covey's own libraries back.
    AdapterEntry(
        "crewai", "frameworks.crewai:CrewAI", "crewai.Crew crewai.Agent crewai.Flow", aliases="crew"
    ),
    AdapterEntry("strands", "frameworks.strands:Strands", "strands.Agent"),
    AdapterEntry(
        "semantic_kernel",
        "frameworks.semantic_kernel:SemanticKernel",
        "semantic_kernel.Agent",
        aliases="sk",
    ),
    # Protocols and programs.
    AdapterEntry("http", "protocols.http:HttpAdapter", "covey.HttpAgent"),
    AdapterEntry("command", "protocols.command:CommandAdapter", "covey.CommandAgent"),
    AdapterEntry(
        "mcp", "protocols.mcp:McpAdapter", "covey.McpAgent", takes_names=True, composite=True
    ),
    AdapterEntry("a2a", "protocols.a2a:A2AAdapter", "covey.A2AAgent"),
    AdapterEntry("nemoclaw", "services.nemoclaw:NemoClawAdapter", "covey.NemoClawAgent"),
    # Services.
    AdapterEntry("assistants", "services.assistants:Assistants", "covey.OpenAIAssistant"),
    AdapterEntry("vertex", "services.vertex:Vertex", "covey.VertexAgent"),
    AdapterEntry("claude", "services.claude:Claude", "claude_agent_sdk.ClaudeAgentOptions"),
    AdapterEntry("codex", "services.codex:Codex", "covey.CodexAgent"),
    AdapterEntry("copilot", "services.copilot:Copilot", "covey.CopilotAgent"),
)
BUILT_IN = {entry.name: entry for entry in ENTRIES}

Factory = Callable[[], Adapter]
_unused: dict[Factory, Adapter] = {}


def adapter_for(target: object) -> str | None:
    """The name of a built-in or an installed adapter that runs `target`."""
    if isinstance(target, type):
        return None
    if entry := _entry_for(type(target)):
        return entry.name
    for package in _packages(type(target)):
        # Another adapter is loaded only for objects of the package that it is named after.
        if (factory := installed().get(package)) and _sample(factory).recognises(target):
            return package
    return None


def is_part(target: object) -> bool:
    entry = _entry_for(type(target))
    return entry is not None and not _classes(type(target)).isdisjoint(entry.parts.split())


def description_of(target: object) -> str:
    """Frameworks have many words for it."""
    found = (getattr(target, key, None) for key in ("description", "handoff_description", "goal"))
    return " ".join(next((each for each in found if each and isinstance(each, str)), "").split())


def built_in(name: str) -> type[BuiltIn]:
    kind: type[BuiltIn] = resolve_name(f"covey.adapters.{BUILT_IN[name].home}")
    return kind


@cache
def installed() -> dict[str, Factory]:
    """Other packages' adapters. None is imported until its factory is called."""
    from importlib.metadata import entry_points

    return {each.name: partial(_built, each.load) for each in entry_points(group=ENTRY_POINTS)}


def _built(load: Callable[[], Factory]) -> Adapter:
    return load()()


@cache
def _sample(factory: Factory) -> Adapter:
    _unused[factory] = factory()
    return _unused[factory]


def from_entry_point(name: str) -> Adapter:
    """The one that was built to recognise an object, unless a runtime has taken it already."""
    factory = installed()[name]
    return _unused.pop(factory, None) or factory()


def _entry_for(kind: type) -> AdapterEntry | None:
    classes = _classes(kind)
    return next((each for each in ENTRIES if not classes.isdisjoint(each.classes.split())), None)


def _classes(kind: type) -> set[str]:
    return {
        f"{home}.{each.__name__}"
        for each in kind.__mro__
        for home in (_package(each), each.__module__)
    }


def _packages(kind: type) -> list[str]:
    packages = dict.fromkeys(map(_package, kind.__mro__))
    return [each for each in packages if each not in sys.stdlib_module_names and each != "covey"]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]
