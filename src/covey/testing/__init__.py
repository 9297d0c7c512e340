"""Tests agents without a provider: a scripted model, a context, a clock, replay and crash tests."""

from covey.runtime.evaluation.api import Report
from covey.runtime.evaluation.checks import Transcript
from covey.testing.clock import SkippingClock
from covey.testing.durable import assert_durable
from covey.testing.replay import assert_replays
from covey.testing.scripted import ScriptedModel, call
from covey.testing.unit import context

__all__ = [
    "Report",
    "ScriptedModel",
    "SkippingClock",
    "Transcript",
    "assert_durable",
    "assert_replays",
    "call",
    "context",
]
