"""What a turn inherits from its conversation."""

import pytest

import covey
from covey.testing import ScriptedModel


def model(name):
    return ScriptedModel(lambda request: name, name=f"lab/{name}")


async def test_a_chosen_model_lasts_until_another_is_chosen(runtime):
    made = runtime(covey.ModelAgent("a"), model=model("usual"))

    async def turn(**options):
        return (await made.run("a", "Hi.", session="s", **options)).result

    assert [await turn(model=model("cheap"), user="ann"), await turn(user="ann")] == ["cheap"] * 2
    assert [await turn(), await turn(user="bob")] == ["usual"] * 2
    assert [await turn(user="ann", model="default"), await turn(user="ann")] == ["usual"] * 2


async def test_a_model_that_this_process_lacks_is_not_silently_replaced(runtime):
    await runtime(covey.ModelAgent("a")).run("a", "Hi.", session="s", model=model("own"))

    with pytest.raises(covey.ConfigError, match='conversation "s" uses a model that is not avail'):
        await runtime(covey.ModelAgent("a"), model=model("usual")).run("a", "Hi.", session="s")


async def test_a_message_of_spaces_is_refused(runtime):
    with pytest.raises(covey.ConfigError, match="only spaces"):
        await runtime(covey.ModelAgent("a"), model=model("usual")).run("a", " \n", session="s")
