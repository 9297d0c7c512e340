"""When the loop warns a model, corrects it, or gives up on it."""

from collections.abc import Sequence

from covey.agents.tool_execution import Result
from covey.agents.transcript import Transcript
from covey.execution.frame import Frame
from covey.execution.requests import turn_name
from covey.types.errors import CoveyError
from covey.types.messages import ToolUse

WARN_WITH_TURNS_LEFT = 2
MAX_BAD_ANSWERS = 3
MAX_REPEATS = 10


class LoopGuard:
    def __init__(self, frame: Frame, transcript: Transcript, *, typed: bool) -> None:
        self._typed = typed
        self._frame = frame
        self._transcript = transcript
        self._bad_answers = 0
        self._last_round: object = None
        self._repeats = 0
        self._warned_at: int | None = None
        # The replies that made the loop give up are recorded, so a retry or a resume sees them
        # again. Each retry or resume therefore gets one more try, or it could never get further.
        self._second_chances = frame.state.reopenings

    @property
    def wants_answer(self) -> bool:
        return self._bad_answers > 0 and self._typed

    @property
    def has_acted(self) -> bool:
        """Whether an empty reply is acceptable: models often add nothing after their tools ran."""
        return self._last_round is not None

    def warn_of_limit(self, turn: int) -> None:
        """Warn the model shortly before its last turn, and again if a resume raises the limit."""
        frame, note = self._frame, f"warned-{turn}"
        due = turn > 1 and frame.scope.limits.iterations - turn + 1 == WARN_WITH_TURNS_LEFT
        if self._warned_at == turn - WARN_WITH_TURNS_LEFT:
            self._transcript.add_notice("Your limit was raised. Carry on with the task.")
        # A recorded warning is repeated, whatever the limit is now.
        recorded = turn_name(turn) in frame.state.children
        if note in (frame.state.notes or ()) or (due and not recorded):
            frame.note(note, {"iterations": frame.scope.limits.iterations})
            self._warned_at = turn
            self._transcript.add_notice(
                f"You have {WARN_WITH_TURNS_LEFT} replies left before your iteration limit, this "
                "one included. Finish up, and give your final answer by the last."
            )

    def saw_calls(self, calls: Sequence[ToolUse], results: Sequence[Result]) -> None:
        this_round = ([(call.name, call.arguments) for call in calls], results)
        self._repeats = self._repeats + 1 if this_round == self._last_round else 1
        self._last_round = this_round
        if self._repeats == MAX_REPEATS:
            self._repeats = 0
            self.give_up(
                "repetition",
                f"the same call of {calls[0].name} was repeated {MAX_REPEATS} times in a row, "
                "with the same result",
            )

    def saw_bad_answer(self, problem: str) -> None:
        self._bad_answers += 1
        if self._bad_answers % MAX_BAD_ANSWERS:
            self._transcript.add_notice(f"That is not a valid answer: {problem}. Answer again.")
        else:
            self.give_up("output", f"no valid answer in {self._bad_answers} tries: {problem}")

    def give_up(self, kind: str, problem: str) -> None:
        if not self._second_chances:
            raise CoveyError(f'"{self._frame.scope.agent}": {problem}', kind=kind)
        self._second_chances -= 1
        self._transcript.add_notice(f"That did not work: {problem}. Try another way.")
