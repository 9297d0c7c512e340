"""The worktree of a call whose result fails a workflow's validation."""

import pytest
from pydantic import BaseModel

import covey
from covey.testing import ScriptedModel, assert_durable, call
from tests.snapshots.conftest import LINES, edit

pytestmark = pytest.mark.slow

FAILED, UNSURE, SURE = {"status": "FAILED"}, {"confidence": 0.2}, {"confidence": 0.9}


def with_line(text):
    return LINES.replace("line 2\n", f"{text}\n")


def editor(name, *results):
    """Its nth call writes "NAME n" in place of the same line, and returns the nth result."""
    prompts = []

    def note_prompt(prompt):
        prompts.append(prompt)
        return len(prompts)

    async def work(task: covey.Task, ctx: covey.Context):
        count = await ctx.step("count", note_prompt, task.prompt, read_only=True)
        await edit(ctx, "line 2\n", f"{name} {count}\n")
        return results[count - 1]

    return covey.agent(work, name=name), prompts


def validating(agent, *later, undo=None, **keys):
    steps = [{"agent": agent, "isolation": "worktree", "undo": undo}, *later]
    return covey.Sequential("flow", agents=steps, handoff_validation=True, **keys)


def model_editor(name, text, answer, **options):
    change = call("edit", path="a.txt", old="line 2\n", new=f"{text}\n")
    model = ScriptedModel([change, answer])
    return covey.ModelAgent(name, model=model, tools=["edit"], isolation="worktree", **options)


class Report(BaseModel):
    status: str


async def test_nothing_is_merged_and_a_resume_asks_again(runtime, tree):
    fixer, _ = editor("fixer", FAILED, SURE)
    failed = await runtime.run(validating(fixer))
    assert (failed.status, failed.error.kind) == ("failed", "validation")
    assert tree.read("a.txt") == LINES
    (kept,) = (tree.root / ".covey/worktrees").iterdir()
    assert (kept / "a.txt").read_text() == with_line("fixer 1")

    assert (await runtime.resume(failed.run)).result == SURE
    assert tree.read("a.txt") == with_line("fixer 2")


async def test_only_the_attempt_that_passes_is_merged(runtime, tree):
    fixer, prompts = editor("fixer", UNSURE, UNSURE, SURE)
    assert (await runtime.run(validating(fixer))).result == SURE
    assert tree.read("a.txt") == with_line("fixer 3")
    assert prompts[1].endswith("so its changes were not merged. Try again.")


async def test_a_fallback_starts_from_the_unchanged_files_and_can_see_the_work(runtime, tree):
    @covey.agent
    async def senior(task: covey.Task, ctx: covey.Context):
        await edit(ctx, "line 2\n", "senior\n")
        return task.context["failure"]

    failure = (await runtime.run(validating(editor("fixer", FAILED)[0], fallback=senior))).result
    assert (tree.read("a.txt"), failure["result"]) == (with_line("senior"), FAILED)
    assert "-line 2\n+fixer 1\n" in failure["diff"]


async def test_a_person_who_accepts_the_result_gets_its_changes_once(runtime, tree):
    @covey.agent
    async def later(ctx: covey.Context):
        await ctx.wait_for("go")

    before = tree.state()
    flow = validating(editor("fixer", FAILED)[0], later, fallback="manual_review")
    waiting = await runtime.run(flow)
    assert tree.state() == before
    assert waiting.approvals[0].question.endswith("Merge the changes and go on?")

    await runtime.approve(waiting.approvals[0].id)
    assert (await runtime.signal(waiting.run, "go")).status == "completed"
    assert tree.read("a.txt") == with_line("fixer 1")
    assert [*(tree.root / ".covey/worktrees").iterdir()] == []
    assert (await runtime.undo(waiting.run)).status == "completed"
    assert tree.state() == before


@pytest.mark.parametrize(("answer", "status"), [("approve", "completed"), ("reject", "rejected")])
async def test_a_person_who_replaces_or_rejects_the_result_gets_no_changes(
    runtime, tree, answer, status
):
    waiting = await runtime.run(validating(editor("fixer", FAILED)[0], fallback="manual_review"))
    outcome = await getattr(runtime, answer)(waiting.approvals[0].id, data={"by": "hand"})
    assert (outcome.status, tree.read("a.txt")) == (status, LINES)


@pytest.mark.parametrize("fallback", ["manual_review", "escalate"])
async def test_a_conflict_after_the_acceptance_can_be_resolved(runtime, tree, fallback):
    waiting = await runtime.run(validating(editor("fixer", FAILED)[0], fallback=fallback))
    tree.write("a.txt", with_line("mine"))
    failed = await runtime.approve(waiting.approvals[0].id)
    assert (failed.error.kind, tree.read("a.txt")) == ("conflict", with_line("mine"))

    tree.write("a.txt", LINES)
    assert (await runtime.resume(waiting.run)).result == FAILED
    assert tree.read("a.txt") == with_line("fixer 1")


@pytest.mark.parametrize("has_conflict", [False, True])
async def test_a_replay_and_a_crash_test_agree_and_merge_nothing(runtime, tree, has_conflict):
    waiting = await runtime.run(validating(editor("fixer", FAILED)[0], fallback="manual_review"))
    tree.write("a.txt", with_line("mine") if has_conflict else LINES)
    await runtime.approve(waiting.approvals[0].id)
    tree.write("a.txt", LINES)
    before = tree.state()

    assert (await runtime.replay(waiting.run)).differences == []
    assert (await assert_durable(runtime, waiting.run)).notes == []
    assert tree.state() == before


async def test_a_replay_notices_that_the_result_would_now_be_merged(tree):
    def runtime_with(threshold):
        fixer, _ = editor("fixer", UNSURE)
        keys = {"confidence_threshold": threshold, "retry_policy": {"max_attempts": 1}}
        return covey.Runtime([validating(fixer, **keys)], folder=tree.root, yes=True)

    async with runtime_with(0.7) as runtime:
        run = (await runtime.run("flow")).run
    async with runtime_with(0.1) as runtime:
        (difference,) = (await runtime.replay(run)).differences
    assert difference.startswith("flow: the result changed")


@pytest.mark.parametrize("answer", ["approve", "reject"])
async def test_the_steps_own_undo_gets_the_result_and_restores_no_files(tree, answer):
    undone = []

    @covey.agent
    async def take_back(task: covey.Task):
        undone.append(task.input)

    flow = validating(editor("fixer", FAILED)[0], undo="take_back", fallback="manual_review")
    async with covey.Runtime([take_back], folder=tree.root, yes=True) as runtime:
        waiting = await runtime.run(flow)
        await getattr(runtime, answer)(waiting.approvals[0].id)
        before = tree.state()
        assert (await runtime.undo(waiting.run)).status == "completed"
    assert (undone, tree.state()) == ([FAILED], before)


async def test_an_accepted_merge_inside_a_worktree_leaves_nothing_to_undo(runtime, tree):
    inner = validating(editor("fixer", FAILED)[0], fallback="manual_review")
    flow = covey.Sequential("outer", agents=[{"agent": inner, "isolation": "worktree"}])
    waiting = await runtime.run(flow)
    await runtime.approve(waiting.approvals[0].id)

    assert [each["status"] for each in (await runtime.undo(waiting.run)).result] == ["undone"]
    assert tree.read("a.txt") == LINES


async def test_a_fork_can_accept_the_result_and_so_can_the_original_run(runtime, tree):
    waiting = await runtime.run(validating(editor("fixer", FAILED)[0], fallback="manual_review"))
    fork = await runtime.fork(waiting.run, "flow/fixer.manual_review")

    for each in (fork, waiting):
        assert (await runtime.approve(each.approvals[0].id)).result == FAILED
        assert tree.read("a.txt") == with_line("fixer 1")
    assert [*(tree.root / ".covey/worktrees").iterdir()] == []


async def test_a_fork_gets_past_a_step_that_needed_a_resume(runtime, tree):
    flow = validating(editor("fixer", FAILED, SURE)[0], covey.agent(lambda: "done", name="last"))
    run = (await runtime.run(flow)).run
    assert (await runtime.resume(run)).result == "done"

    fork = await runtime.fork(run, "flow/last")
    assert (fork.result, tree.read("a.txt")) == ("done", with_line("fixer 2"))
    assert (await runtime.fork(fork.run, "flow/last")).result == "done"


async def test_the_diff_takes_any_bytes_and_hides_secrets(tree):
    @covey.agent
    async def fixer(ctx: covey.Context):
        await ctx.step("write", write, ctx.workspace)
        return FAILED

    def write(folder):
        (folder / "latin.txt").write_bytes("café\n".encode("latin-1"))
        (folder / "binary").write_bytes(bytes(range(256)))
        (folder / "a.txt").write_text("s3cr3t-value-0123456789\n")

    secrets = ["s3cr3t-value-0123456789"]
    async with covey.Runtime(folder=tree.root, secrets=secrets) as runtime:
        (asked,) = (await runtime.run(validating(fixer, fallback="manual_review"))).approvals
        diff = asked.data["failure"]["diff"]
        assert ("latin.txt" in diff, "-line 2" in diff, "s3cr3t" in diff) == (True, True, False)
        await runtime.approve(asked.id)
    assert (tree.root / "latin.txt").read_bytes() == "café\n".encode("latin-1")


async def test_the_last_escalation_is_what_a_person_accepts(runtime, tree):
    senior = model_editor("senior", "senior", '{"status": "failed"}', output=Report)
    flow = validating(editor("fixer", FAILED)[0], fallback="escalate", escalation_path=[senior])
    waiting = await runtime.run(flow)
    assert (waiting.status, tree.read("a.txt")) == ("waiting", LINES)

    assert (await runtime.approve(waiting.approvals[0].id)).result == {"status": "failed"}
    assert tree.read("a.txt") == with_line("senior")


async def test_each_part_of_a_parallel_step_is_validated(runtime, tree):
    branches = {
        name: [{"agent": editor(name, result)[0], "isolation": "worktree"}]
        for name, result in (("bad", FAILED), ("good", SURE))
    }
    flow = covey.Parallel("flow", branches=branches, handoff_validation=True, fallback="skip_agent")
    assert (await runtime.run(flow)).status == "completed"
    assert tree.read("a.txt") == with_line("good 1")


@pytest.mark.parametrize("is_reviewed", [False, True])
async def test_a_hierarchy_validates_its_delegates(runtime, tree, is_reviewed):
    @covey.agent
    async def boss(ctx: covey.Context):
        return (await ctx.call("lead", check=False)).status

    lead = model_editor("lead", "lead", '{"status": "failed"}', output=Report)
    path = ["manual_review"] * is_reviewed + ["supervisor"]
    flow = covey.Hierarchical(
        "flow", supervisor=boss, teams={"team": {"lead": lead}}, escalation_path=path
    )
    outcome = await runtime.run(flow)
    assert tree.read("a.txt") == LINES
    if is_reviewed:
        assert (await runtime.approve(outcome.approvals[0].id)).result == "completed"
        assert tree.read("a.txt") == with_line("lead")
    else:
        assert outcome.result == "failed"


async def test_a_call_that_no_workflow_validates_is_merged_whatever_it_returns(runtime, tree):
    outsider, _ = editor("outsider", FAILED)

    @covey.agent
    async def boss(ctx: covey.Context):
        await ctx.call("lead")  # This escalates, so the senior's result is validated.
        return (await ctx.call(outsider, isolation="worktree", check=False)).status

    flow = covey.Hierarchical(
        "flow",
        supervisor=boss,
        teams={"team": {"lead": covey.agent(lambda: FAILED, name="lead")}},
        escalation_path=[covey.agent(lambda: SURE, name="senior"), "supervisor"],
    )
    assert (await runtime.run(flow)).result == "completed"
    assert tree.read("a.txt") == with_line("outsider 1")
