"""The middleware chain. Every agent, model and tool call passes through it, top to bottom.

A middleware that ignores most calls is a plain function, which passes those on without creating a
coroutine. So a call's stack holds only the middleware that act on it.
"""

from collections.abc import Collection

from covey.execution.calls import AgentCall, Middleware, ModelCall, Proceed, ToolCall, compose
from covey.execution.middleware.admission import (
    ConcurrencyLimit,
    ProviderThrottle,
    call_order,
    pool_slots,
)
from covey.execution.middleware.approval import approval
from covey.execution.middleware.budget import budget
from covey.execution.middleware.intent import intent
from covey.execution.middleware.perform import perform
from covey.execution.middleware.reconfirm import confirm_retry, reconfirm_approvals
from covey.execution.middleware.record import record
from covey.execution.middleware.retry import retry
from covey.execution.middleware.timeout import timeout
from covey.execution.middleware.unknown_outcome import settle_timeouts
from covey.guard.grants.guardian import Guardian
from covey.guard.hooks.middleware import CommandHooks
from covey.guard.policy import Policy
from covey.guard.rates import Rates
from covey.project.settings import Settings
from covey.runtime.checks.rules import RuleChecker


def chain(
    settings: Settings,
    distribute: Middleware,
    hooks: Middleware,
    veto: Proceed,
    rules: RuleChecker,
    policy: Policy,
    commands: CommandHooks,
    rates: Rates,
    guardian: Guardian,
) -> Proceed:
    agents, models, tools = {AgentCall}, {ModelCall}, {ToolCall}
    every = agents | models | tools
    middleware: list[tuple[Middleware, Collection[type]]] = [
        (record, every),  # First, so that a finished step reaches nothing else.
        (reconfirm_approvals, agents | tools),
        (distribute, agents),  # A call that becomes a child run passes the rest there.
        (rules, agents),
        (hooks, every),
        (policy, tools),  # After the hooks, so that the final arguments are checked.
        (commands.around(approval(policy.permit, veto)), tools),
        (retry(settings.retry), agents | models),  # Each attempt queues and is timed on its own.
        (confirm_retry, agents | tools),  # These two apply to each attempt of a retry.
        (settle_timeouts, agents | tools),  # A workflow's group is a tool call.
        (pool_slots, every),
        (call_order, tools),
        (rates, agents | tools),
        (budget, models),  # Before the slots: a call that is out of money must not hold one.
        (ProviderThrottle(), models),
        (ConcurrencyLimit(settings.limits.concurrency), models | tools),
        (guardian, tools),  # After all queues, since a grant can expire meanwhile.
        (timeout, every),  # Likewise, so that only running time counts.
        (intent, models | tools),
    ]
    chains = {
        kind: compose([each for each, kinds in middleware if kind in kinds], perform)
        for kind in every
    }
    return lambda call: chains[type(call)](call)
