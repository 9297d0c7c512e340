"""Fits a request's output cap, thinking and sampling to what its model accepts."""

from dataclasses import dataclass

from covey.models.profiles import EVERY_EFFORT, Profile
from covey.types.messages import Effort, Request, Thinking

BUDGETS: dict[str, int] = {
    "low": 2048,
    "medium": 8192,
    "high": 16_384,
    "xhigh": 32_768,
    "max": 48_000,
}
MIN_BUDGET = 1024
ANSWER_TOKENS = 16_000


@dataclass(frozen=True, slots=True)
class RequestPlan:
    """At most one of `effort`, `budget` and `off` is set. With none, the model's default holds."""

    cap: int | None
    effort: Effort | None = None
    budget: int | None = None
    off: bool = False

    @property
    def thinks(self) -> bool:
        return bool(self.effort or self.budget)


def plan(
    request: Request, profile: Profile, default_cap: int | None, *, budgets: bool
) -> RequestPlan:
    """`budgets` is whether the format has thinking budgets."""
    requested: Thinking | None = "off" if request.thinking == 0 else request.thinking
    tokens = requested if isinstance(requested, int) else BUDGETS.get(requested or "", 0)
    cap = request.max_output
    if cap is None and default_cap is not None:
        cap = max(default_cap, tokens + ANSWER_TOKENS) if tokens else default_cap
    if cap is not None and profile.output_limit is not None:
        cap = min(cap, profile.output_limit)

    if requested is None:
        return RequestPlan(cap)
    if requested == "off":
        if profile.off is None:
            return RequestPlan(cap, effort=next(iter(profile.efforts), None))
        return RequestPlan(cap, off=True)
    if budgets and profile.takes_budget and (isinstance(requested, int) or not profile.efforts):
        # Thinking counts against the cap, so a quarter of the cap is kept for the answer.
        budget = min(max(tokens, MIN_BUDGET), cap * 3 // 4 if cap else tokens + MIN_BUDGET)
        return (
            RequestPlan(cap, budget=budget) if budget >= MIN_BUDGET else RequestPlan(cap, off=True)
        )
    wanted = next((each for each in EVERY_EFFORT if tokens <= BUDGETS[each]), "max")
    supported = [each for each in profile.efforts if BUDGETS[each] <= BUDGETS[wanted]]
    return RequestPlan(cap, effort=next(iter(supported[-1:] or profile.efforts), None))


def sampling(request: Request, profile: Profile, plan: RequestPlan) -> dict[str, float]:
    """The request's sampling parameters that the model accepts."""
    asked = {"temperature": request.temperature, "top_p": request.top_p}
    given = {name: value for name, value in asked.items() if value is not None}
    if profile.sampling == "never" or (profile.sampling == "unless_thinking" and plan.thinks):
        return {}
    if profile.family == "gpt" and profile.sampling == "unless_thinking" and not plan.off:
        return {}
    if profile.family == "claude" and "temperature" in given:  # Claude takes one of the two.
        return {"temperature": min(given["temperature"], 1)}
    return given
