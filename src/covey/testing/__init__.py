"""Tests agents without a provider: a scripted model, a context, a clock, replay and crash tests."""

from covey.testing.clock import SkippingClock
from covey.testing.durable import assert_durable
from covey.testing.replay import assert_replays
from covey.testing.scripted import ScriptedModel, call
from covey.testing.unit import context

__all__ = ["ScriptedModel", "SkippingClock", "assert_durable", "assert_replays", "call", "context"]
