import base64
import subprocess

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support import write_files

TOKEN = "ghp_" + "a1B2" * 9
BASIC = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
REMOTE = f'[remote "origin"]\n\turl = https://alice:{TOKEN}@example.com/team/app.git\n'


@pytest.fixture
def told(runtime, tmp_path):
    """What a model is told of one call in the workspace `work`."""

    async def result(use, workspace=tmp_path / "work", **settings):
        model = ScriptedModel([use, "Done."])
        agent = covey.ModelAgent("a", tools=["*"], model=model)
        await runtime(agent, yes=True, **settings).run("a", workspace=workspace)
        return model.requests[-1].messages[-1].text

    return result


@pytest.mark.parametrize(
    ("config", "secret"),
    [
        (REMOTE, TOKEN),
        (f"url = https://{TOKEN}@example.com/a", TOKEN),
        (f"pushurl = https://{TOKEN}:x-oauth-basic@example.com/a", TOKEN),
        ("url = https://bob:p%40ss%2Fword@example.com/a", "p%40ss%2Fword"),
        ("url = https://bob:hunter2@example.com/a", "hunter2"),
        (f'[url "https://oauth2:{TOKEN}@example.com/"]\ninsteadOf = https://example.com/', TOKEN),
        (f"[http]\nextraheader = AUTHORIZATION: basic {BASIC}", BASIC),
        (f'[http]\nextraHeader = "PRIVATE-TOKEN: {TOKEN}"', TOKEN),
        (f'[credential]\nhelper = "!f() {{ echo \\"password={TOKEN}\\"; }}; f"', TOKEN),
    ],
)
async def test_a_credential_does_not_reach_the_model(told, tmp_path, config, secret):
    write_files(tmp_path, {"work/.git/config": config})

    text = await told(call("read", path=".git/config"))

    assert secret not in text
    assert "[redacted]" in text


async def test_names_are_no_secrets(told, tmp_path):
    config = "url = https://christopher@example.com/a\nurl = ssh://git@example.com/b"
    text = "christopher pushes to git@example.com"
    write_files(tmp_path, {"work/.git/config": config, "work/a.txt": text})

    assert await told(call("read", path="a.txt")) == text


@pytest.mark.parametrize(
    "files",
    [
        {".git/config": REMOTE},
        {"work/.git/modules/lib/x/HEAD": "", "work/.git/modules/lib/x/config": REMOTE},
        {"work/.git/HEAD": "", "work/.gitmodules": REMOTE},
        {"work/.git/config": "[include]\npath = ../../more", "more": REMOTE},
        {
            "work/.git": "gitdir: ../main/.git/worktrees/work\n",
            "main/.git/worktrees/work/commondir": "../..\n",
            "main/.git/config": REMOTE,
        },
    ],
)
async def test_wherever_the_configuration_is(told, tmp_path, files):
    write_files(tmp_path, files | {"work/copy.txt": TOKEN})

    assert await told(call("read", path="copy.txt")) == "[redacted]"


async def test_a_remote_that_is_added_later(runtime, tmp_path):
    write_files(tmp_path, {"clone/.git/config": "[core]"})
    model = ScriptedModel([call("read", path="clone/.git/config"), "Done."] * 2)
    made = runtime(covey.ModelAgent("a", tools=["read"], model=model))
    await made.run("a")

    write_files(tmp_path, {"clone/.git/config": REMOTE})
    await made.run("a")

    assert "alice:[redacted]@" in model.requests[-1].messages[-1].text


@pytest.mark.sandbox
async def test_in_the_output_of_a_command(told, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path / "work/vendor/lib"], check=True)
    with (tmp_path / "work/vendor/lib/.git/config").open("a") as config:
        config.write(REMOTE)

    assert "alice:[redacted]@" in await told(call("shell", command="git -C vendor/lib remote -v"))


@pytest.mark.parametrize("file", [".git/config", ".env"])
@pytest.mark.parametrize("word", ["password", "postgres"])
async def test_a_plain_word_is_masked_only_in_its_address(tmp_path, file, word):
    address = f"http://admin:{word}@host/a.git"
    write_files(tmp_path, {file: f"url={address}", "a.py": f"login({word}) # {address}"})
    model = ScriptedModel([call("read", path="a.py"), "Done."])

    async with covey.Runtime.load(tmp_path, model=model, journal=":memory:") as made:
        await made.run(covey.ModelAgent("a", tools=["read"]), "Go.")

    assert model.requests[-1].messages[-1].text == f"login({word}) # http:[redacted]/a.git"
