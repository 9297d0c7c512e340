import threading

import pytest

from tests.emulator import Fail, Say
from tests.support import covey_json, write_files
from tests.teams.support import (
    CLAUDE,
    GPT,
    OPEN,
    agent,
    by_agent,
    completed,
    delegate,
    results,
    settings,
    speaker,
)

TEAM = {
    **agent("lead", agents=["counter", "shouter"]),
    **agent("counter", description="Counts fruit.", tools=["read", "write"]),
    **agent("shouter", description="Shouts.", tools=["read", "write"]),
    "fruit.txt": "apple\npear\napple\n",
}


def team_at_work():
    """The specialists meet before they go on, which they can only if they run together."""
    meeting = threading.Barrier(2, timeout=30)

    def read(_):
        meeting.wait()
        return Say(calls=[("read", {"path": "fruit.txt"})])

    def write(path, change):
        return lambda seen: Say(
            calls=[("write", {"path": path, "content": change(results(seen)[0].text)})]
        )

    return by_agent(
        lead=[
            delegate(("counter", "Count the apples."), ("shouter", "Shout the list.")),
            lambda seen: " ".join(result.text for result in results(seen)),
        ],
        counter=[read, write("out/count.txt", lambda text: str(text.count("apple"))), "Counted."],
        shouter=[read, write("out/loud.txt", str.upper), "Shouted."],
    )


async def test_a_lead_delegates_to_two_specialists_that_read_and_write_files(
    load, emulator, model, tmp_path
):
    emulator.respond = team_at_work()
    runtime = load(model, TEAM, policy={"allow": ["write(out/**)"]})

    assert completed(await runtime.run("lead", "Sort out the fruit.")) == "Counted. Shouted."
    assert (tmp_path / "out/count.txt").read_text() == "2"
    assert "PEAR" in (tmp_path / "out/loud.txt").read_text()
    openings = {(speaker(r), r.messages[0].text, *r.tools) for r in emulator.requests}
    assert openings == {
        ("lead", "Sort out the fruit.", "delegate"),
        ("counter", "Count the apples.", "read", "write"),
        ("shouter", "Shout the list.", "read", "write"),
    }


@pytest.mark.slow
def test_the_command_runs_the_same_team(emulator, tmp_path):
    emulator.respond = team_at_work()
    write_files(tmp_path, TEAM | {"covey.yaml": settings(GPT, emulator.url)})

    outcome = covey_json(tmp_path, "run", "lead", "Sort out the fruit.", "--yes")

    assert outcome["result"] == "Counted. Shouted."
    assert outcome["usage"]["input_tokens"] == sum(r.input_tokens for r in emulator.requests)
    assert (tmp_path / "out/count.txt").read_text() == "2"
    assert "PEAR" in (tmp_path / "out/loud.txt").read_text()


async def test_a_lead_sees_each_childs_true_cause_of_failure(load, emulator, model):
    files = {
        **agent("lead", agents=["broken", "endless"]),
        **agent("broken"),
        **agent("endless", tools=["list"], limits={"iterations": 3}),
    }
    emulator.respond = by_agent(
        lead=[delegate(("broken", "Go."), ("endless", "Go.")), "Both failed."],
        broken=[Fail(403, "This account may not use the model.")],
        endless=[Say("Still looking.", calls=[("list", {})])] * 3,
    )

    assert completed(await load(model, files).run("lead", "Go.")) == "Both failed."

    broken, endless = results(emulator.requests[-1])
    assert (broken.is_error, endless.is_error) == (True, True)
    assert "This account may not use the model" in broken.text
    assert "limit of 3 iterations" in endless.text
    assert "Still looking." in endless.text
    assert [speaker(seen) for seen in emulator.requests].count("broken") == 1


BRANCHES = [f"branch {number}" for number in range(12)]
FAN = {**agent("lead", agents=["worker"]), **agent("worker")}
TOO_MANY = Fail(429, "Too many requests.", {"retry-after": "0.05"})


def fan_out(work):
    tasks = delegate(*(("worker", branch) for branch in BRANCHES))
    return by_agent(lead=[tasks, "Done."], worker=[work])


async def test_twelve_branches_all_finish_on_a_server_that_takes_three_at_once(
    load, emulator, model
):
    room, overrun = threading.Semaphore(3), threading.Event()

    def work(seen):
        if not room.acquire(blocking=False):
            overrun.set()
            return TOO_MANY
        assert overrun.wait(30)
        room.release()
        return f"{seen.messages[0].text} is done"

    emulator.respond = fan_out(work)
    runtime = load(model, FAN, retry={"initial_delay": 0, "max_attempts": 5})

    completed(await runtime.run("lead", "Go."))

    assert [r.text for r in results(emulator.requests[-1])] == [f"{b} is done" for b in BRANCHES]


async def test_finished_branches_survive_those_that_run_out_of_retries(load, emulator, model):
    unlucky = BRANCHES[::4]
    emulator.respond = fan_out(lambda seen: TOO_MANY if seen.messages[0].text in unlucky else "Ok.")

    completed(await load(model, FAN).run("lead", "Go."))

    for branch, result in zip(BRANCHES, results(emulator.requests[-1]), strict=True):
        assert result.is_error == (branch in unlucky)
        assert ("gave up after 2 attempts" if result.is_error else "Ok.") in result.text


@pytest.mark.parametrize("models", [[CLAUDE, GPT, OPEN], [GPT, OPEN, CLAUDE], [OPEN, CLAUDE, GPT]])
async def test_fallback_models_take_over_in_the_middle_of_a_task(load, emulator, models):
    down, gone = Fail(503, "Down."), Fail(404, "No such model.")
    look = Say(thinking="Look first.", calls=[("read", {"path": "a.txt"})])
    emulator.script(look, down, down, gone, look, "It says hello.")
    files = agent("reader", model=models, tools=["read"], thinking="low") | {"a.txt": "hello"}

    assert completed(await load(OPEN, files).run("reader", "Read it.")) == "It says hello."

    first, second, third = (name.partition("/")[2] for name in models)
    assert [seen.model for seen in emulator.requests] == [first, first, first, second, third, first]
    assert ["hello" in result.text for result in results(emulator.requests[-1])] == [True, True]
