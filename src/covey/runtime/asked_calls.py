"""What the policy found out about the call that an approval is for, and the call's diff."""

from dataclasses import dataclass

from covey.execution.run_state import RunState
from covey.guard.workspace import Place, Workspace
from covey.runtime.config import RuntimeConfig
from covey.snapshots.diff import hunks
from covey.tools.textfile import checked_encoding, decode_file, open_regular
from covey.types.errors import CoveyError
from covey.types.limits import MB
from covey.types.outcome import Approval
from covey.types.values import Json

TEXT_ARGUMENTS = {"write": ("content",), "edit": ("old", "new")}
"""The arguments that a diff shows, by tool."""
MAX_FILE_BYTES = 2 * MB
MAX_MATCHED_LINES = 4000


@dataclass(frozen=True, slots=True)
class AskedCall:
    approval: Approval
    is_asked_by_default: bool = False
    """Only the tool's own setting asks: no rule, hook or guard does."""
    place: Place | None = None
    """The file of a `write` or an `edit`. None if no tool may touch that path now."""
    is_readable: bool = False
    """The agent may read that file without asking."""


def asked_call(config: RuntimeConfig, approval: Approval, state: RunState) -> AskedCall:
    """`state` is that of the approval's run."""
    step = state.steps.get(approval.step)
    if step is None or approval.kind != "tool" or not isinstance(approval.data, dict):
        return AskedCall(approval)
    verdicts = (v for name, v in (step.notes or {}).items() if name.partition("#")[0] == "policy")
    asks = [each for each in verdicts if each["verdict"] == "ask"]
    by_default = {each["rule"] for each in asks} == {"default"} and not approval.needs_person
    about_file = [each for each in asks if "workspace" in each]
    if not (about_file and isinstance(path := approval.data.get("path"), str)):
        return AskedCall(approval, by_default)
    # The path is checked again, since links and the policy may have changed while the run waited.
    policy, facts = config.settings.policy, about_file[-1]
    original = config.folder / facts["workspace"]
    root = config.folder / facts.get("worktree", original)
    rules = policy.rules((), config.registry.guards.rules)
    workspace = Workspace(root, config.folder, config.store.path, rules, policy.paths, (), original)
    try:
        place = workspace.locate(path)
    except CoveyError:
        return AskedCall(approval)
    # The agent's own rules were checked for the recorded file only.
    is_same_file = facts.get("readable") == place.relative
    is_readable = is_same_file and workspace.may_read(place) and root.is_dir()
    return AskedCall(approval, by_default, place, is_readable)


def diff_of(config: RuntimeConfig, call: AskedCall) -> str | None:
    """A unified diff of a `write` or an `edit`, without its two lines of file names.

    None for another call, or for one that would change nothing. Secrets are masked.
    """
    data, names = call.approval.data, TEXT_ARGUMENTS.get(call.approval.tool or "", ())
    if not (names and isinstance(data, dict) and all(isinstance(data.get(n), str) for n in names)):
        return None
    # The arguments are masked, so the file must be too, or a secret would count as a change.
    present = _text_of(call.place, data) if call.place and call.is_readable else None
    texts = [data[name] for name in names]
    if present is not None:
        present = config.secrets.redact(present)
        if "\r\n" in present:  # The tools keep a file's line ends.
            present, *texts = (each.replace("\r\n", "\n") for each in (present, *texts))
        if (changed := _changed(present, texts, bool(data.get("replace_all")))) is not None:
            return "\n".join(hunks(present, changed, MAX_MATCHED_LINES)) or None
    if len(texts) == 1:
        heading, texts = "@@ the whole file; any text that it has now is not shown @@", ["", *texts]
    else:
        heading = "@@ the replaced text only; the file is not shown @@"
    marked = zip("-+", texts, strict=True)
    lines = (mark + line for mark, text in marked if text for line in text.split("\n"))
    return "\n".join([heading, *lines])


def _text_of(place: Place, arguments: dict[str, Json]) -> str | None:
    """Empty for a new file. None for one that is large, or is not text."""
    try:
        with open_regular(place.path, place.relative) as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            return None
        return decode_file(data, place.relative, checked_encoding(arguments.get("encoding")))[0]
    except FileNotFoundError:
        return ""
    except (OSError, CoveyError):
        return None


def _changed(present: str, texts: list[str], replace_all: bool) -> str | None:
    """The file's text after the call. None for an edit that does not fit the file."""
    if len(texts) == 1:
        return texts[0]
    old, new = texts
    count = present.count(old) if old else 0
    return present.replace(old, new) if count == 1 or (count and replace_all) else None
