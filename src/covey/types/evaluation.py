"""The names by which an evaluation's runs are found in the journal."""

from typing import Final

EVALUATION: Final = "covey:eval"
"""The agent of an evaluation, whose child runs are its trials."""
USER_LABEL: Final = "eval_user"
"""Names the case's user on each run of a trial, so that `forget` finds the run."""
