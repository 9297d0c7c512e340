"""The order of the chain. Every agent, model and tool call passes these links, top to bottom."""

from covey.core.calls import Middleware, Proceed, compose
from covey.core.middleware.approval import approval
from covey.core.middleware.budget import budget
from covey.core.middleware.intent import intent
from covey.core.middleware.perform import perform
from covey.core.middleware.record import record
from covey.core.middleware.retry import retry
from covey.core.middleware.slots import Pace, Slots, in_order, seated
from covey.core.middleware.timeout import timeout
from covey.guard.guardian import Guardian
from covey.guard.policy import Policy
from covey.guard.rates import Rates
from covey.project.settings import Settings


def chain(
    settings: Settings,
    spread: Middleware,
    hooks: Middleware,
    policy: Policy,
    rates: Rates,
    guardian: Guardian,
) -> Proceed:
    return compose(
        [
            record,  # First, so that a finished step reaches nothing else.
            spread,  # A call that becomes a run of its own passes the links below there.
            hooks,
            policy,  # After the hooks: it judges, and a person approves, what will really run.
            approval(policy.permit),
            retry(settings.retry),  # Each attempt queues, reserves and is timed on its own.
            seated,
            in_order,
            rates,
            budget,  # Before the slots, which a call that is out of money must not hold.
            Pace(),
            Slots(settings.limits.concurrency),
            guardian,  # After all that waits, since a grant can end meanwhile.
            timeout,  # Likewise, so that only running time counts.
            intent,
        ],
        perform,
    )
