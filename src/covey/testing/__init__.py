"""Tests agents without a provider: a scripted model, a context, and replay of recorded runs."""

from covey.testing.replay import assert_replays
from covey.testing.scripted import ScriptedModel, call
from covey.testing.unit import context

__all__ = ["ScriptedModel", "assert_replays", "call", "context"]
