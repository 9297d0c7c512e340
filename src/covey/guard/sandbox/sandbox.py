"""Chooses a backend, says what it leaves unprotected, and runs programs in it."""

import asyncio
import contextlib
import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from covey.execution.threads import invoke
from covey.guard.decisions import Refusal
from covey.guard.git_credentials import GitCredentials
from covey.guard.sandbox import process, system
from covey.guard.sandbox.backends import Backend, Unconfined, candidates
from covey.guard.sandbox.history import History, history_of
from covey.guard.sandbox.layout import Layout, mounts_for
from covey.guard.sandbox.linked_git import linked_git
from covey.guard.sandbox.process import Launch, Program, Result
from covey.guard.sandbox.scan import Scan, linked_paths, scan_workspace
from covey.guard.sandbox.settings import GAPS, Gap, SandboxSettings
from covey.guard.sandbox.watch import Watch, fixed_names
from covey.guard.workspace import Workspace, is_credentials, logins_folder
from covey.types.errors import ToolError

_CLEANUP = "from covey.guard.sandbox.watch import finish_orphaned; finish_orphaned()"
_self_test_lock = threading.Lock()


class Sandbox:
    def __init__(
        self, settings: SandboxSettings, env: Mapping[str, str], git: GitCredentials | None = None
    ) -> None:
        self.settings = settings
        self._env = env
        self._git = git

    async def gaps(self, workspace: Workspace) -> list[Gap]:
        """The protections that a command here would lack, beyond those that the policy accepts."""
        lacking: list[Gap] = await invoke(partial(self.lacking, workspace))
        return [gap for gap in lacking if gap not in self.settings.accept]

    async def run(
        self, program: Program, workspace: Workspace, seconds: float, waived: Sequence[Gap]
    ) -> Result:
        """Run a program. If cancelled, this waits until the program's processes are gone."""
        if new := [gap for gap in await self.gaps(workspace) if gap not in waived]:
            raise Refusal(f"since this call was allowed, {GAPS[new[0]]}. Call it again.", "sandbox")
        stop = threading.Event()
        work = asyncio.ensure_future(invoke(partial(self._run, program, workspace, seconds, stop)))
        try:
            result: Result = await asyncio.shield(work)
        except asyncio.CancelledError:
            stop.set()
            await asyncio.gather(work, return_exceptions=True)
            raise
        return result

    def backend(self, workspace: Workspace) -> tuple[Backend, list[str]]:
        """The best backend that works, and why the better backends do not. This blocks."""
        if os.name != "posix":
            raise ToolError("commands cannot be run on this system. On Windows, use WSL.")
        # Not from the workspace, where a command could have left a program of that name.
        folders = [Path(each) for each in self._env.get("PATH", os.defpath).split(os.pathsep)]
        absolute = (each for each in folders if each.is_absolute())
        safe = [each for each in absolute if not each.resolve().is_relative_to(workspace.root)]
        failures: list[str] = []
        for each in candidates(shutil.which("bwrap", path=os.pathsep.join(map(str, safe)))):
            if self.settings.backend in ("auto", each.name):
                with _self_test_lock:
                    if (failure := _self_test(each)) is None:
                        return each, failures
                failures.append(failure)
        return Unconfined(), failures

    def lacking(self, workspace: Workspace) -> list[Gap]:
        """The protections that a command here would lack, accepted or not. This blocks."""
        backend, _ = self.backend(workspace)
        gaps = {*backend.gaps} - {"protected", "network" if self.settings.network else ""}
        if linked_paths(workspace) or (
            "protected" in backend.gaps and self._has_protected(workspace)
        ):
            gaps.add("protected")
        return [gap for gap in GAPS if gap in gaps]

    def _has_protected(self, workspace: Workspace) -> bool:
        if fixed_names(workspace):
            return True
        found = scan_workspace(workspace, modules=False)
        protected = found.hidden or found.read_only
        return bool(protected or _readable_secrets(workspace, self._readable(workspace)))

    def _readable(self, workspace: Workspace) -> list[Path]:
        home = workspace.home or workspace.original
        more = (home / os.path.expanduser(each) for each in self.settings.read)  # noqa: PTH111
        given = [Path(os.path.normpath(each)) for each in more]
        if workspace.original != workspace.root:
            given += system.installed_packages(workspace.original)
        return system.readable(workspace.root, given)

    def _run(
        self, program: Program, workspace: Workspace, seconds: float, stop: threading.Event
    ) -> Result:
        backend, root = self.backend(workspace)[0], workspace.root
        readable = self._readable(workspace)
        by_mounts = sys.platform == "linux" and "protected" not in backend.gaps
        with _scratch() as scratch:
            watch = Watch(workspace, placeholders=by_mounts)
            try:
                if self._git:  # The command could print the settings of any repository.
                    self._git.learn(*watch.before.repositories)
                history = history_of(workspace, watch.before.hidden)
                layout = self._layout(workspace, scratch, readable, watch.before, history)
                words = list(program.words)
                env = system.environment(self._env, self.settings.env, workspace, scratch, readable)
                if program.script is not None:
                    (scratch / "script.py").write_text(program.script, encoding="utf-8")
                    words.append(str(scratch / "script.py"))
                    inherited = env.get("PYTHONPATH") if workspace.original != root else None
                    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), inherited]))
                cleanup = {
                    "command": [sys.executable, "-I", "-c", _CLEANUP],
                    "input": pickle.dumps(watch).hex(),
                    "fds": [watch.lock],
                    "scratch": str(scratch),
                }
                launch = Launch(words, env, seconds, backend, layout, self.settings, cleanup)
                result = process.run(launch, stop)
            finally:
                quarantined = watch.finish()
        if history.note and not result.success and "git" in f"{program.words[-1]}{program.script}":
            result = replace(result, notes=(*result.notes, history.note))
        return replace(result, quarantined=tuple(quarantined))

    def _layout(
        self,
        workspace: Workspace,
        scratch: Path,
        readable: list[Path],
        scan: Scan,
        history: History,
    ) -> Layout:
        """What the command may see and change. This also fills the folder `scratch`."""
        root, hidden = workspace.root, scan.hidden - history.visible
        if history.closed_by:
            hidden.add(root / ".git")
        system.prepare_scratch(scratch, (path.relative_to(root).as_posix() for path in hidden))
        git_objects, hidden_in_original = _paths_in_original(workspace, readable)
        hidden |= hidden_in_original | _readable_secrets(workspace, readable)
        mounts = mounts_for(hidden, scan.read_only | history.visible, root)
        absent = [path for path in fixed_names(workspace) if not path.exists()]
        layout = Layout(root, scratch, readable, mounts, absent, self.settings.network)
        if history.closed_by:
            return layout
        if linked := linked_git(root):
            return replace(
                layout,
                readable=[*readable, *linked.readable],
                mounts=[*mounts, *linked.protected()],
                also_writable=linked.writable,
            )
        return replace(layout, readable=[*readable, *git_objects])


def _paths_in_original(
    workspace: Workspace, readable: Sequence[Path]
) -> tuple[list[Path], set[Path]]:
    """For an isolated call: the git objects that it borrows, and what it must not see outside."""
    if (original := workspace.in_original) is workspace:
        return [], set()
    hidden = scan_workspace(original, modules=False).hidden - {original.root / ".covey"}
    linked = linked_git(original.root)
    objects = (linked.common if linked else original.root / ".git") / "objects"
    is_closed = history_of(original, hidden).closed_by or original.root / ".git" in hidden
    closed = {path for path in hidden if any(map(path.is_relative_to, readable))}
    return [objects] if objects.is_dir() and not is_closed else [], closed


def _readable_secrets(workspace: Workspace, readable: Sequence[Path]) -> set[Path]:
    """The user's logins and the project's secrets, if in a readable folder as /usr/src/app is."""
    paths = [logins_folder()]
    if project := workspace.home:
        paths += [e for e in project.iterdir() if e.name == ".covey" or is_credentials(e.name)]
    if journal := workspace.journal:
        paths += [e for e in journal.parent.glob("*") if e.name.startswith(journal.name)]
    real = {path.resolve() for path in paths if path.exists()}
    for above in reversed(workspace.root.parents):  # A worktree lies in `.covey`.
        if above in real:
            real = real - {above} | {each for each in above.iterdir() if each != workspace.root}
    return {path for path in real if any(path.is_relative_to(each) for each in readable)}


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="covey-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


@cache
def _self_test(backend: Backend) -> str | None:
    """Why the backend is unusable, or None. A test command must work, and stay confined."""
    with _scratch() as folder:
        inside, scratch, outside = folder / "inside", folder / "scratch", folder / "outside"
        inside.mkdir()
        outside.write_text("visible")
        system.prepare_scratch(scratch, ())
        layout = Layout(inside, scratch, system.readable(inside, ()))
        words = ["/bin/sh", "-c", 'echo written > file && cat file "$0"', str(outside)]
        cleanup = {"command": ["true"], "input": "", "fds": [], "scratch": str(folder)}
        env = {"PATH": os.defpath}
        launch = Launch(words, env, 60, backend, layout, SandboxSettings(), cleanup)
        try:
            result = process.run(launch, threading.Event())
        except ToolError as error:
            return str(error)
    if result.stdout == "written\n":
        return None
    return f"{backend.name} failed its self-test: {(result.stdout + result.stderr).strip()}"
