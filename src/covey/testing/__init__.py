"""Tests agents without a provider: a scripted model, a context, a clock, replay and crash tests."""

from typing import TYPE_CHECKING

from covey.system.lazy import export_lazily

if TYPE_CHECKING:
    from covey.testing.clock import SkippingClock as SkippingClock
    from covey.testing.durable import assert_durable as assert_durable
    from covey.testing.evaluation import Report as Report, Transcript as Transcript
    from covey.testing.replay import assert_replays as assert_replays
    from covey.testing.scripted import ScriptedModel as ScriptedModel, call as call
    from covey.testing.unit import context as context
else:  # pytest imports this package for its plugin, in every project that has covey installed.
    export_lazily(
        globals(),
        {
            "clock": "SkippingClock",
            "durable": "assert_durable",
            "evaluation": "Report Transcript",
            "replay": "assert_replays",
            "scripted": "ScriptedModel call",
            "unit": "context",
        },
    )
