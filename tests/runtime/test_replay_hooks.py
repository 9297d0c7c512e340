import dataclasses

import pytest

import covey
from tests.support.shop import Shop


@covey.before(tool="refund")
def cap(call):
    return call.replace(arguments=call.arguments | {"amount": 30})


@covey.before(tool="refund")
def lower_cap(call):
    return call.replace(arguments=call.arguments | {"amount": 20})


@covey.before(tool="refund")
def refuse(call):
    raise covey.Rejected("no refunds")


@covey.before(action="model")
def be_brief(call):
    return call.replace(request=dataclasses.replace(call.request, instructions="Be brief."))


@covey.after(tool="refund")
def stamp(call, result):
    return result + "!"


@covey.after(tool="refund")
def other_stamp(call, result):
    return result + "?"


async def differences(folder, then, now):
    async with covey.Runtime([Shop().clerk()], folder=folder, middleware=then) as runtime:
        run = (await runtime.run("clerk", "Refund 7")).run
    async with covey.Runtime([Shop().clerk()], folder=folder, middleware=now) as runtime:
        return "".join((await runtime.replay(run)).differences)


@pytest.mark.parametrize(
    ("then", "now", "found"),
    [
        ([], [cap], "other input"),
        ([cap], [], "other input"),
        ([cap], [lower_cap], '+  "amount": 20'),
        ([], [be_brief], "Be brief."),
        ([be_brief], [], "Be brief."),
        ([], [refuse], "no refunds"),
        ([refuse], [], "a hook refused this call, but not now"),
        ([], [stamp], "receipt-1!"),
        ([stamp], [], "code has changed"),
        ([stamp], [other_stamp], "code has changed"),
    ],
)
async def test_a_changed_hook_is_noticed(tmp_path, then, now, found):
    assert found in await differences(tmp_path, then, now)


@pytest.mark.parametrize("hooks", [[cap, be_brief, stamp], [refuse]])
async def test_the_same_hooks_replay_unchanged_and_watchers_do_not_run(tmp_path, hooks):
    seen = []
    watcher = covey.before(seen.append, tool="*", watch=True)
    assert await differences(tmp_path, hooks, [*hooks, watcher]) == ""
    assert seen == []
