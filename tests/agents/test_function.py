import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

import covey
from tests.support.servers import stored_in


async def test_a_sync_function_runs_off_the_event_loop(runtime):
    def where(task):
        """Says where
        it ran.

        And more.
        """
        return threading.current_thread() is threading.main_thread()

    assert (await runtime(where).run("where")).result is False
    assert covey.agent(where).description == "Says where it ran."


async def test_user_labels_and_deps_are_inherited_and_deps_is_never_stored(runtime, tmp_path):
    @covey.agent
    def child(ctx):
        return [ctx.user, dict(ctx.labels), len(ctx.deps), ctx.agent]

    rt = runtime(covey.Sequential("flow", agents=[child]))
    outcome = await rt.run("flow", user="u1", labels={"team": "a"}, deps="connection-string")
    await rt.aclose()

    assert outcome.result == ["u1", {"team": "a"}, 17, "child"]
    assert b"connection-string" not in stored_in(tmp_path / "journal.db")


async def chunks(task):
    yield "one "
    yield "two"


def sync_chunks(task):
    yield from ("one ", "two")


@pytest.mark.parametrize("function", [chunks, sync_chunks])
async def test_a_generator_streams_its_text(runtime, function):
    events = [event async for event in runtime().stream(function)]

    assert [e.text for e in events if isinstance(e, covey.events.TextDelta)] == ["one ", "two"]
    assert events[-1].outcome.result == "one two"


async def test_a_declared_result_is_checked_and_typed(runtime):
    class Total(BaseModel):
        cents: int

    def total(task) -> Total:
        return {"cents": task.input}

    rt = runtime(total)

    assert (await rt.run("total", input=5)).result == Total(cents=5)
    assert "cents: should be a valid integer" in (await rt.run("total", input="x")).error.message


async def test_an_exception_is_a_failed_outcome_and_unchecked_calls_return_it(runtime):
    @covey.agent
    def broken(task):
        raise KeyError("score")

    @covey.agent
    async def boss(task, ctx):
        child = await ctx.call(broken, check=False)
        return [child.status, child.error.kind, child.error.message]

    assert (await runtime(boss).run("boss")).result == ["failed", "error", "KeyError: 'score'"]


async def test_any_object_with_the_protocol_is_an_agent(runtime):
    class Echo:
        name, description = "echo", "Repeats."

        async def run(self, task, ctx):
            return task.prompt

    rt = runtime()
    rt.add("parrot", Echo())

    assert (await rt.run("parrot", "lone \udc80 surrogate")).result == "lone ? surrogate"


def test_run_sync_works_from_many_threads():
    double = covey.agent(lambda task: task.input * 2, name="double")

    with covey.Runtime([double], journal=":memory:") as runtime, ThreadPoolExecutor(4) as pool:
        outcomes = pool.map(lambda n: runtime.run_sync("double", input=n), range(8))

        assert [outcome.result for outcome in outcomes] == [n * 2 for n in range(8)]


@pytest.mark.parametrize(
    ("mistake", "problem"),
    [
        (lambda: covey.agent(lambda task: 1), "needs a name"),
        (lambda: covey.agent(lambda a, b: 1, name="x"), r"should be \(task\) or \(task, ctx\)"),
        (lambda: covey.Runtime([42]), "42 is not an agent"),
        (lambda: covey.Runtime(limit={}), 'Did you mean "limits"'),
        (lambda: covey.Runtime([covey.ModelAgent("a"), covey.ModelAgent("a")]), "two agents"),
    ],
)
def test_mistakes_in_setting_up_say_what_to_do(mistake, problem):
    with pytest.raises(covey.ConfigError, match=problem):
        mistake()
