"""`ModelAgent`: instructions, a model and tools. Markdown agents are also of this class."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Annotated, Any, Generic, Literal, TypeAlias, get_args

from pydantic import Field, field_validator

from covey.agents.loop import LoopConfig, run_loop
from covey.agents.output import Output
from covey.agents.project_instructions import opening
from covey.agents.toolset import Toolset
from covey.execution.context import Context, call_target, frame_of
from covey.execution.frame import Frame
from covey.execution.protocols import Agent, Isolation, ModelLike, OnFailure, Services, Traits
from covey.execution.threads import invoke
from covey.execution.tool import Arguments, FunctionStep, Tool
from covey.guard.instruction_files import Audience
from covey.guard.settings import AgentPolicy, AgentPolicyLike
from covey.models.settings import ExtraBody
from covey.tools import delegate, skill
from covey.tools.conversation import handoff_among
from covey.tools.function import Function, function_tool
from covey.tools.provider import ProviderTool
from covey.types.errors import ConfigError, StepError, unknown
from covey.types.limits import Budget, BudgetLike, Count, Limits, LimitsLike
from covey.types.messages import Effort, Request, Thinking
from covey.types.outcome import ResultT_co
from covey.types.schema import Options
from covey.types.task import Task
from covey.types.values import Json, as_text, decode

INHERIT = "inherit"
"""As a model's name, this selects the model of the nearest enclosing model agent."""

Instructions: TypeAlias = str | Callable[[Context], str | Awaitable[str]]
_COMPUTED = {"computed": True}
"""In a recorded definition: the instructions come from a function."""

Temperature = Annotated[float, Field(ge=0, le=2, strict=True)]
TopP = Annotated[float, Field(gt=0, le=1, strict=True)]
THINKING_KEYS = ("type", "enabled", "budget_tokens", "effort")


class Behavior(Options):
    temperature: Temperature | None = None
    top_p: TopP | None = None


DEFAULT_BEHAVIOR = "balanced"
"""If the settings redefine this preset, it applies to the agents that name none."""
PRESETS = {
    "deterministic": {"temperature": 0.1, "top_p": 0.5},
    "precise": {"temperature": 0.2, "top_p": 0.6},
    "balanced": {"temperature": 0.5, "top_p": 0.85},
    "creative": {"temperature": 0.7, "top_p": 0.95},
    "exploratory": {"temperature": 0.9, "top_p": 0.98},
}


class ModelOptions(Behavior):
    """The settings of a model agent that are plain values, in Python and in frontmatter alike."""

    behavior: str | None = None
    thinking: Effort | Literal["off"] | Count | None = None
    max_output: Count | None = None
    extra_body: ExtraBody | None = None
    """Fields to add to each request, for what covey has no setting for."""
    on_failure: OnFailure | None = None
    isolation: Isolation | None = None

    @field_validator("thinking", mode="plain")
    @classmethod
    def _parse_thinking(cls, given: Any) -> Thinking | None:
        if isinstance(given, dict) and given.keys() <= {*THINKING_KEYS}:
            off = given.get("type") == "disabled" or given.get("enabled") is False
            given = not off and given.get("budget_tokens", given.get("effort", True))
        if isinstance(given, bool):
            return "medium" if given else "off"
        efforts = (None, "off", *get_args(Effort))
        if (isinstance(given, int) and given > 0) or given in efforts:
            thinking: Thinking | None = given
            return thinking
        raise ValueError("should be a number of tokens, or off, low, medium, high, xhigh or max")


@dataclass(frozen=True, eq=False, repr=False)
class ModelAgent(Generic[ResultT_co]):
    """A model that calls tools in a loop until it has an answer."""

    name: str
    """The name by which the agent is run and delegated to."""
    instructions: Instructions = ""
    """The system prompt, or a function of the context that is called once and recorded."""
    _: KW_ONLY
    description: str = ""
    """What other agents read when they choose a delegate."""
    model: ModelLike | None = None
    """`provider/model`, or a list of that model and its fallbacks. Default: the runtime's."""
    tools: Sequence[Tool | Function | str] = ()
    """Tools, plain functions, and names or globs of the runtime's tools.

    `*` means all tools, and `shell(git diff *)` gives a tool for those calls only.
    """
    agents: Sequence[Agent | str] | None = None
    """The agents that this agent may delegate to. Setting this adds the `delegate` tool."""
    handoffs: Sequence[Agent | str] = ()
    """The agents that may be handed the conversation. Setting this adds the `handoff` tool."""
    knowledge: Sequence[str] = ()
    """The collections of documents that the agent can search and cite."""
    output: type[ResultT_co] | Mapping[str, Any] | None = None
    """A class or a JSON Schema that the result must match. By default, the result is text."""
    behavior: str | None = None
    """A preset of `temperature` and `top_p`, such as `precise` or `creative`."""
    temperature: float | None = None
    """Replaces the preset's temperature."""
    top_p: float | None = None
    """Replaces the preset's `top_p`."""
    thinking: Thinking | bool | None = None
    """An effort such as `high`, a number of tokens, or `off`."""
    max_output: int | None = None
    """The most tokens that one reply may have."""
    extra_body: Mapping[str, Any] | None = None
    """Fields to add to each request to the provider."""
    on_failure: OnFailure | None = None
    """`undo` undoes the run if this agent fails. By default, the run stays resumable."""
    isolation: Isolation | None = None
    """`worktree` gives each call its own copy of the files, which is merged at the end."""
    limits: LimitsLike | None = None
    """Limits on turns, depth and time for each call of the agent."""
    budget: BudgetLike | None = None
    """Caps on dollars and tokens for each call of the agent."""
    policy: AgentPolicyLike | None = None
    """The agent's own `ask` and `deny` rules."""
    skills: Sequence[str] | None = None
    """The project's skills that the agent may load. Setting this adds the `skill` tool."""
    preloaded_skills: Sequence[str] = ()
    """Skills whose text the agent gets from the start."""
    project_instructions: Audience | None = None
    """Which of the project's instruction files, such as `AGENTS.md`, the agent gets."""
    disallowed_tools: Sequence[str] = ()
    """Tools that the agent may not use, even if `tools` includes them."""
    ignore_unknown_tools: bool = False
    """Leave out the names in `tools` that match no tool, instead of failing."""
    traits: Traits[ResultT_co] = field(init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ConfigError("a ModelAgent needs a name")
        if not (isinstance(self.instructions, str) or _takes_one_argument(self.instructions)):
            raise ConfigError(f"{self._what}: instructions should be text, or a function of ctx")
        if self.handoffs and self.output is not None:
            raise ConfigError(f"{self._what}: it can have an output or handoffs, but not both")
        if self.project_instructions not in (None, *(choices := get_args(Audience))):
            problem = unknown("project_instructions", str(self.project_instructions), choices)
            raise ConfigError(f"{self._what}: {problem}")
        # Built now, so that a mistake is raised where the agent is written, and not in a run.
        object.__setattr__(self, "traits", self._build_traits())

    def __repr__(self) -> str:
        return f"<ModelAgent {self.name}>"

    def _build_traits(self) -> Traits[ResultT_co]:
        policy = AgentPolicy.of(self.policy, f"{self._what}: policy")
        definition = {
            "name": self.name,
            "description": self.description,
            "instructions": _COMPUTED if callable(self.instructions) else self.instructions,
            "model": self._model_names(),
            "tools": [each if isinstance(each, str) else each.name for each in self._entries],
            "disallowed_tools": _as_list(self.disallowed_tools) or None,
            "ignore_unknown_tools": self.ignore_unknown_tools or None,
            "agents": self.team,
            "handoffs": self.handoff_names or None,
            "knowledge": self.collections or None,
            "skills": None if self.skills is None else self.skill_names,
            "preloaded_skills": _as_list(self.preloaded_skills) or None,
            "project_instructions": self.project_instructions,
            "output": self._output and self._output.schema,
            "policy": policy.given() or None,
            **self._options.model_dump(warnings=False),
        }
        return Traits(
            kind="model",
            on_failure=self._options.on_failure,
            isolation=self._options.isolation,
            limits=Limits.of(self.limits, f"{self._what}: limits"),
            budget=Budget.of(self.budget, f"{self._what}: budget"),
            restrictions=(*policy.restrictions(self.name), *self.toolset.restrictions),
            definition=as_text({k: v for k, v in definition.items() if v is not None}),
            typed=self._output.typed if self._output else None,
            output_schema=self._output.schema if self._output else None,
            members=[
                *(m for m in _as_list(self.agents) if not (isinstance(m, str) and "*" in m)),
                *_as_list(self.handoffs),
            ],
        )

    @classmethod
    def restored(cls, definition: Json, current: Agent | None) -> "ModelAgent":
        """The agent as it was recorded. Its code, limits and rules come from `current`."""
        if definition["instructions"] == _COMPUTED:
            definition = definition | {"instructions": partial(_current_instructions, current)}
        if not isinstance(current, ModelAgent):
            return cls(**definition)
        own = {each.name: each for each in current.toolset.wanted if isinstance(each, Tool)}
        kept: dict[str, Any] = {
            "tools": [own.get(name, name) for name in definition["tools"]],
            "limits": current.limits,
            "budget": current.budget,
            "policy": current.policy,
            "max_output": current.max_output,
        }
        if definition.get("model") == current._model_names():
            kept["model"] = current.model
        if current._output and definition.get("output") == current._output.schema:
            kept["output"] = current.output
        return cls(**definition | kept)

    @cached_property
    def toolset(self) -> Toolset:
        try:
            return Toolset.of(self.name, self._entries, _as_list(self.disallowed_tools))
        except ValueError as error:
            raise ConfigError(f"{self._what}: {error}") from None

    @cached_property
    def _entries(self) -> list[Tool | str]:
        given = _as_list(self.tools)
        tools = [each if isinstance(each, Tool | str) else function_tool(each) for each in given]
        names = {each.partition("(")[0] for each in tools if isinstance(each, str)}
        implied = [delegate.NAME] * bool(self.agents) + [skill.NAME] * bool(self.skills)
        return tools + [each for each in implied if names.isdisjoint(["*", each])]

    @property
    def skill_names(self) -> list[str]:
        return ["*"] if self.skills is None else _as_list(self.skills)

    @property
    def collections(self) -> list[str]:
        return _as_list(self.knowledge)

    @property
    def handoff_names(self) -> list[str]:
        return [each if isinstance(each, str) else each.name for each in _as_list(self.handoffs)]

    @property
    def inherits_model(self) -> bool:
        return self._model_names() == [INHERIT]

    @property
    def team(self) -> list[str] | None:
        if self.agents is None:
            return None
        return [each if isinstance(each, str) else each.name for each in _as_list(self.agents)]

    async def run(self, task: Task, ctx: Context) -> Any:
        frame = frame_of(ctx)
        run, own = frame.run, _callers_model(frame) if self.inherits_model else self.model
        models = run.services.choose_models(own, run.state.terms)
        tools = [tool for tool in await self._tools(ctx) if await _may_offer(tool, frame)]
        if hands_off := bool(self.handoffs) and frame.scope.in_conversation:
            found = map(frame.find_agent, names := self.handoff_names)
            tools.append(
                handoff_among({n: a.description for n, a in zip(names, found, strict=True)})
            )
        parts = (
            await self._instructions(frame),
            await opening(ctx, self.project_instructions, _as_list(self.preloaded_skills)),
            self._output.instruction if self._output else "",
        )
        request = Request(
            model=models[0].name,
            fallbacks=tuple(model.name for model in models[1:]),
            instructions=run.services.secrets.mask("\n\n".join(filter(None, parts))),
            messages=(),
            agent=self.name,
            output_schema=self._output.schema if self._output else None,
            thinking=self._options.thinking,
            max_output=self.max_output,
            extra_body=self._options.extra_body,
            **self.sampling(run.services),
        )
        config = LoopConfig(
            request,
            models[0],
            tools,
            self._output,
            hands_off,
            bool(self.knowledge),
            self.project_instructions,
        )
        return await run_loop(config, task, ctx)

    async def _instructions(self, frame: Frame) -> str:
        if not callable(function := self.instructions):
            return function

        async def compute(_: Arguments, ctx: Context) -> str:
            text = await invoke(partial(function, ctx), name=ctx.key)
            if not isinstance(text, str):
                raise ConfigError(f"{self._what}: instructions should return text, not {text!r}")
            return text

        step = FunctionStep(name="instructions", invoke=compute, read_only=True)
        return str(await call_target(frame.child(step.name), step, {}))

    async def _tools(self, ctx: Context) -> list[Tool]:
        frame = frame_of(ctx)
        services = frame.run.services
        lookup, wanted = services.tool_lookup, self.toolset.wanted
        found = await lookup.tools(wanted, ctx, optional=self.ignore_unknown_tools)
        found += services.knowledge.tools(self.collections) if self.knowledge else ()
        given = [own for tool in found if (own := self._narrowed(tool))]
        tools = [tool for tool in given if tool is not delegate.delegate()]
        # In a hierarchy, the role decides the delegates, whatever the agent's own file says.
        role = frame.scope.hierarchy.team_of(self.name) if frame.scope.hierarchy else None
        if role is not None:
            team = {name: services.agent(member).description for name, member in role.items()}
        else:
            team = self.delegates_in(services) if len(tools) < len(given) else {}
        return [*tools, delegate.delegate_among(team)] if team else tools

    def _narrowed(self, tool: Tool) -> Tool | None:
        if self.toolset.withholds(tool.name):
            return None
        if isinstance(tool, skill.SkillTool):
            return narrowed if (narrowed := tool.among(self.skill_names)).skills else None
        return tool

    def delegates_in(self, services: Services) -> dict[str, str]:
        """The agent's delegates, with their descriptions. A glob never matches the agent itself."""
        wanted = ["*"] if self.team is None else self.team
        team: dict[str, str] = {}
        for pattern in wanted:
            if "*" in pattern:
                found = [n for n in services.agents if fnmatchcase(n, pattern) and n != self.name]
                team |= {name: services.agents[name].description for name in sorted(found)}
            else:
                try:
                    team[pattern] = services.agent(pattern).description
                except ConfigError as error:
                    raise ConfigError(f"{self._what}: {error}") from None
        return team

    def sampling(self, services: Services) -> dict[str, Any]:
        """Only the values that someone chose. A provider's own defaults suit its models best."""
        if (name := self.behavior or DEFAULT_BEHAVIOR) not in services.behaviors:
            raise ConfigError(unknown("behavior", name, services.behaviors))
        preset = services.behaviors[name]
        is_chosen = self.behavior or preset is not PRESETS[DEFAULT_BEHAVIOR]
        own = {"temperature": self.temperature, "top_p": self.top_p}
        return {**(preset if is_chosen else {}), **{k: v for k, v in own.items() if v is not None}}

    @property
    def _what(self) -> str:
        return f'agent "{self.name}"'

    @cached_property
    def _options(self) -> ModelOptions:
        given = {key: getattr(self, key) for key in ModelOptions.model_fields}
        return ModelOptions.of(given, self._what)

    @cached_property
    def _output(self) -> Output | None:
        return None if self.output is None else Output(self.output, self._what)

    def _model_names(self) -> list[str] | None:
        return [m if isinstance(m, str) else m.name for m in _as_list(self.model)] or None


async def _may_offer(tool: Tool, frame: Frame) -> bool:
    """covey never sees the calls of a provider's tool, so the offer is the step that is checked."""
    if not isinstance(tool, ProviderTool):
        return True

    async def offer(*_: object) -> str:
        return "Offered to the model."

    try:
        await call_target(frame.child(tool.name), replace(tool, invoke=offer), {})
    except StepError as error:
        if error.kind != "rejected":
            raise
        frame.handled(error)
        return False
    return True


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _current_instructions(agent: Agent | None, ctx: Context) -> str | Awaitable[str]:
    """For a resumed agent whose function had not returned yet. A function cannot be recorded."""
    if not isinstance(agent, ModelAgent):
        problem = "the function for its instructions no longer exists. Restore the agent to resume."
        raise ConfigError(f'agent "{ctx.agent}": {problem}')
    return agent.instructions(ctx) if callable(agent.instructions) else agent.instructions


def _callers_model(frame: Frame) -> list[str] | None:
    """The inherited model, from recorded definitions so that a resume finds the same model."""
    for step in frame.state.lineage():
        stored = decode(step.definition) if step.definition else {}
        if "instructions" in stored and stored.get("model") != [INHERIT]:
            names: list[str] | None = stored.get("model")
            return names
    return None


def _as_list(given: Any) -> list[Any]:
    """Wrap a single item in a list. Otherwise a string would be read letter by letter."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]
