"""The types that a test of `Runtime.evaluate` and its scorers work with."""

from covey.runtime.evaluation.api import Report as Report
from covey.runtime.evaluation.checks import Transcript as Transcript
