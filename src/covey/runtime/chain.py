"""The middleware chain. Every agent, model and tool call passes through it, top to bottom.

A middleware that ignores most calls is a plain function, which passes those on without creating a
coroutine. So a call's stack holds only the middleware that act on it.
"""

from collections.abc import Collection
from functools import cache, partial
from typing import TYPE_CHECKING

from covey.execution.calls import Middleware, Proceed, compose
from covey.execution.middleware.admission import (
    ConcurrencyLimit,
    ProviderThrottle,
    call_order,
    pool_slots,
)
from covey.execution.middleware.approval import approval
from covey.execution.middleware.budget import budget
from covey.execution.middleware.hooks import hooks, veto
from covey.execution.middleware.intent import intent
from covey.execution.middleware.login import suspend_for_login
from covey.execution.middleware.perform import perform
from covey.execution.middleware.reconfirm import confirm_retry, reconfirm_approvals
from covey.execution.middleware.record import record
from covey.execution.middleware.retry import retry
from covey.execution.middleware.timeout import timeout
from covey.execution.middleware.unknown_outcome import settle_timeouts
from covey.execution.tool import CallKind
from covey.guard.git_credentials import GitCredentials
from covey.guard.grants.guardian import Guardian
from covey.guard.hooks.middleware import CommandHooks
from covey.guard.policy import Policy
from covey.guard.project_guards import ProjectGuards
from covey.guard.rates import Rates
from covey.guard.taint.files import FileTaints
from covey.guard.taint.rule import ExposureRule
from covey.guard.taint.sources import Sources
from covey.guard.workspace import Workspace
from covey.runtime.checks.rules import RuleChecker
from covey.runtime.config import RuntimeConfig
from covey.runtime.evaluation.outside_steps import PreventWrites, allow_steps
from covey.runtime.evaluation.recorded import serve_recorded
from covey.runtime.trust import Trust
from covey.snapshots.recorder import FileRecorder
from covey.snapshots.restoring import restore_for_fork
from covey.snapshots.worktrees import Worktrees

if TYPE_CHECKING:
    from covey.guard.sandbox.sandbox import Sandbox

AGENT: set[CallKind] = {"agent"}
MODEL: set[CallKind] = {"model"}
GROUP: set[CallKind] = {"group"}
TOOLS: set[CallKind] = {"tool", "state"}
EXTERNAL: set[CallKind] = {"tool", "step"}
"""Functions that can act outside the journal."""
FUNCTIONS = TOOLS | EXTERNAL
ALL: set[CallKind] = {*AGENT, *MODEL, *GROUP, *FUNCTIONS, "approval", "wait"}


def chain(
    config: RuntimeConfig,
    distribute: Middleware,
    rules: RuleChecker,
    trust: Trust,
    servers: Collection[str],
) -> tuple[Proceed, FileRecorder]:
    def guards() -> ProjectGuards:
        return config.registry.guards  # A reload replaces them.

    settings, store, folder = config.settings, config.store, config.folder
    git = GitCredentials(config.secrets)
    git.learn(folder, config.workspace)

    @cache
    def sandbox() -> "Sandbox":
        from covey.guard.sandbox.sandbox import Sandbox

        return Sandbox(settings.policy.sandbox, config.env, git)

    guardian = Guardian(settings.guardian, store.grants, trust.delegation)
    files = FileTaints(store, folder)
    policy = Policy(
        settings.policy,
        folder,
        store.path,
        sandbox,
        guardian,
        guards,
        git,
        ExposureRule(store),
        files,
        config.knowledge.rules,
    )
    commands = CommandHooks(guards, folder, config.env, servers, policy.permit)
    bounded = partial(Workspace, project=folder, journal=store.path, paths=settings.policy.paths)
    recorder = FileRecorder(config.snapshots, store, folder, policy.workspace, bounded)

    middleware: list[tuple[Middleware, set[CallKind]]] = [
        (record, ALL),  # First, so that a finished step reaches nothing else.
        (allow_steps, ALL),
        (reconfirm_approvals, AGENT | FUNCTIONS),
        # Outside the hooks, so that a result which a hook supplies is tainted too.
        (Sources(policy.bounds), AGENT | MODEL | TOOLS),
        (distribute, AGENT),  # A call that becomes a child run passes the rest there.
        (rules, AGENT),
        (partial(restore_for_fork, recorder), AGENT),
        (Worktrees(recorder), AGENT),  # Outside the hooks, which may refuse the result.
        (recorder.finish, EXTERNAL),
        (hooks(config.middleware), ALL),
        (policy, TOOLS),  # After the hooks, so that the final arguments are checked.
        (policy.check_step, {"step"}),
        (policy.drop_denied_provider_tools, MODEL),
        (commands.around(approval(policy.permit, veto(config.middleware))), FUNCTIONS),
        (retry(settings.retry), AGENT | MODEL),  # Each attempt queues and is timed on its own.
        (confirm_retry, AGENT | FUNCTIONS),  # These two apply to each attempt of a retry.
        (settle_timeouts, AGENT | GROUP),
        (pool_slots, ALL),
        (call_order, TOOLS),
        (serve_recorded, FUNCTIONS),  # Before all that counts a call or records an effect.
        (Rates(settings.policy.rate_limits, store.rate_counter), AGENT | TOOLS),
        (budget, MODEL),  # Before the slots: a call that is out of money must not hold one.
        (ProviderThrottle(), MODEL),
        # Not approvals or shared state: they wait for other calls, which may need a slot.
        (ConcurrencyLimit(settings.limits.concurrency), MODEL | EXTERNAL),
        (guardian, TOOLS),  # After all queues, since a grant can expire meanwhile.
        (files.taint_writes, {"tool"}),
        (recorder.begin, EXTERNAL),
        (suspend_for_login, EXTERNAL),
        (timeout, AGENT | MODEL | GROUP | EXTERNAL),  # Likewise, so only running time counts.
        (intent, MODEL | GROUP | EXTERNAL),  # Shared state commits after the earlier events anyway.
        (PreventWrites(), AGENT),
    ]
    chains = {
        kind: compose([each for each, kinds in middleware if kind in kinds], perform)
        for kind in ALL
    }
    return lambda call: chains[call.kind](call), recorder
