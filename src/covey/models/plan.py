"""Fits a request's wishes to what its model takes."""

from dataclasses import dataclass

from covey.models.catalogue import EVERY_EFFORT, Profile
from covey.types.messages import Effort, Request, Thinking

BUDGETS: dict[str, int] = {
    "low": 2048,
    "medium": 8192,
    "high": 16_384,
    "xhigh": 32_768,
    "max": 48_000,
}
MIN_BUDGET = 1024
ROOM_FOR_ANSWER = 16_000


@dataclass(frozen=True, slots=True)
class RequestPlan:
    """At most one of `effort`, `budget` and `off` is set; with none, the model does as it likes."""

    cap: int | None
    effort: Effort | None = None
    budget: int | None = None
    off: bool = False

    @property
    def thinks(self) -> bool:
        return bool(self.effort or self.budget)


def plan(request: Request, profile: Profile, usual: int | None, *, budgets: bool) -> RequestPlan:
    """`usual` is the default cap, and `budgets` whether the format can state a thinking budget."""
    wish: Thinking | None = "off" if request.thinking == 0 else request.thinking
    tokens = wish if isinstance(wish, int) else BUDGETS.get(wish or "", 0)
    cap = request.max_output
    if cap is None and usual is not None:
        cap = max(usual, tokens + ROOM_FOR_ANSWER) if tokens else usual
    if cap is not None and profile.most_output is not None:
        cap = min(cap, profile.most_output)

    if wish is None:
        return RequestPlan(cap)
    if wish == "off":
        return RequestPlan(cap, effort="low") if profile.off is None else RequestPlan(cap, off=True)
    if budgets and profile.takes_budget and (isinstance(wish, int) or not profile.efforts):
        # Thinking spends the cap, so a quarter of that is kept for the answer.
        budget = min(max(tokens, MIN_BUDGET), cap * 3 // 4 if cap else tokens + MIN_BUDGET)
        return (
            RequestPlan(cap, budget=budget) if budget >= MIN_BUDGET else RequestPlan(cap, off=True)
        )
    wanted = next((each for each in EVERY_EFFORT if tokens <= BUDGETS[each]), "max")
    taken = [each for each in profile.efforts if BUDGETS[each] <= BUDGETS[wanted]]
    return RequestPlan(cap, effort=taken[-1]) if taken else RequestPlan(cap)


def sampling(request: Request, profile: Profile, plan: RequestPlan) -> dict[str, float]:
    """Those of the request's sampling parameters that the model takes."""
    asked = {"temperature": request.temperature, "top_p": request.top_p}
    given = {name: value for name, value in asked.items() if value is not None}
    if profile.sampling == "always":
        return given
    if profile.family == "gpt":
        return given if plan.off else {}
    # Claude takes one or the other, and only under an older API version: too much for a default.
    if profile.sampling == "never" or plan.thinks or not request.sampling_chosen:
        return {}
    if "temperature" in given:
        return {"temperature": min(given["temperature"], 1)}
    return given
