"""Ordinary work goes on inside the sandbox, and the policy's bounds hold there."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support import COVEY, covey_json, until, write_files

pytestmark = pytest.mark.sandbox


async def test_pytest_git_and_a_virtual_environment_work(shell, confined, project):
    files = {"src/test_a.py": "def test_a(tmp_path):\n    (tmp_path / 'a').touch()"}
    write_files(project, files | {".env": "KEY=1", "covey.yaml": "{}"})
    steps = [
        "python -m pytest -q -p no:cacheprovider src",
        "git init -q && git add . && git commit -qm first",
        "git checkout -qb next && sed -i s/a/a/ src/test_a.py && mv src lib && git add -A"
        " && git commit -qm second && git checkout -q - && git ls-files",
        "python -m venv .venv",
        'python -c "import sys; print(sys.prefix)" && pip --version',
    ]

    results = [await shell(step, confined) for step in steps]

    assert [result["success"] for result in results] == [True] * 5, results
    assert "1 passed" in results[0]["stdout"]
    assert results[2]["stdout"] == "covey.yaml\nsrc/test_a.py\n"
    assert results[4]["stdout"].startswith(f"{project / '.venv'}\npip ")
    assert sorted(os.listdir(project)) == [".covey", ".env", ".git", ".venv", "covey.yaml", "src"]


async def test_code_can_use_processes_threads_and_a_server_of_its_own(shell, confined):
    code = """
import asyncio, multiprocessing, socket
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(abs, [-1]), asyncio.run(asyncio.to_thread(len, "ab")))
    server = socket.create_server(("127.0.0.1", 0))
    socket.create_connection(server.getsockname()).send(b"own")
    print(server.accept()[0].recv(3))
"""
    result = await shell(code, confined, tool="code_exec", timeout=100)

    assert result["stdout"] == "[1] 2\nb'own'\n", result


async def test_the_network_opens_only_when_the_policy_gives_it(shell, confined):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"

        assert not (await shell(command, confined))["success"]
        assert (await shell(command, confined | {"network": True}))["success"]
        with server.accept()[0] as connection:
            assert connection.recv(9) == b"hello\n"


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.parametrize("where", ["beside", "inside", "abstract"])
async def test_no_unix_socket_leads_out(shell, confined, project, where, network):
    os.chdir(project)
    address = {"beside": "../s", "inside": "s", "abstract": f"\0{project}"[:100]}[where]
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        code = f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})"

        result = await shell(code, confined | {"network": network}, tool="code_exec")

        server.setblocking(False)
        assert "Error" in result["stderr"]
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_a_further_folder_can_be_read_but_not_changed(shell, confined, tmp_path):
    write_files(tmp_path, {"kit/a": "tool"})

    result = await shell("cat ../kit/a; echo b > ../kit/a", confined | {"read": ["../kit"]})

    assert (result["stdout"], (tmp_path / "kit/a").read_text()) == ("tool", "tool")


async def test_a_project_in_a_readable_folder_keeps_its_secrets(shell, confined, project, tmp_path):
    write_files(tmp_path, {"project/.env": "KEY=1", "project/a": "plain", "work/a": ""})
    command = "cat ../project/{a,.env,.covey/*}"

    result = await shell(command, confined | {"read": [".."]}, workspace=tmp_path / "work")

    assert result["stdout"] == "plain"


@pytest.mark.parametrize("home", ["home", "project/home"])
async def test_logins_are_hidden_in_any_folder(shell, confined, tmp_path, monkeypatch, home):
    write_files(tmp_path / home, {"dotfiles/mcp-logins/oauth.sqlite3": "token", "a": "plain"})
    (tmp_path / home / ".covey").symlink_to("dotfiles")
    monkeypatch.setenv("HOME", str(tmp_path / home))
    command = f"cat ../{home}/{{a,dotfiles/mcp-logins/*,.covey/mcp-logins/*}}"

    result = await shell(command, confined | {"read": [f"../{home}"]})

    assert result["stdout"] == "plain"


async def test_rules_on_files_bind_commands(shell, confined, project):
    files = {"data/hr/pay": "pay", "data/open": "open", "a.lock": "lock", "ask/q": "q", "b": "b"}
    write_files(project, files)
    policy = {"deny": ["read(data/hr)", "write(*.lock)"], "ask": ["read(ask/**)"]}
    command = "cat data/hr/* ask/q data/open a.lock; mv data moved; echo x | tee a.lock new.lock b"

    result = await shell(command, confined, policy=policy)

    assert (result["stdout"], result["quarantined"]) == ("openlockx\n", ["new.lock.quarantined"])
    assert {name: (project / name).read_text() for name in files} == files | {"b": "x\n"}


async def test_a_deny_on_write_makes_the_workspace_read_only(shell, confined, project):
    write_files(project, {"a": "a"})

    result = await shell("cat a; rm a; touch b", confined, policy={"deny": ["write"]})

    assert (result["stdout"], sorted(os.listdir(project))) == ("a", [".covey", "a"])


async def test_the_policys_paths_bind_commands(shell, confined, project):
    write_files(project, {"src/app/a": "a", "src/b": "b", "docs/c": "c"})
    command = "cat src/app/a src/b docs/c; touch src/app/new other"

    result = await shell(command, confined, policy={"paths": ["src/app"]})

    assert (result["stdout"], result["quarantined"]) == ("a", ["other.quarantined"])
    assert (project / "src/app/new").exists()


async def test_a_rule_that_names_a_project_file_opens_it(shell, confined, project):
    command = "mkdir -p agents tools; echo a > agents/a.md; echo t > tools/t.txt"

    await shell(command, confined, policy={"allow": ["write(agents/**)", "write(**)"]})

    assert sorted(os.listdir(project)) == [".covey", "agents"]
    assert (project / "agents/a.md").read_text() == "a\n"


async def test_a_new_repository_keeps_nothing_that_git_would_run(shell, confined, project):
    command = (
        "git init -q a; git init -q b; git -C a config core.fsmonitor x; >b/.git/hooks/pre-push"
    )

    result = await shell(f"{command}; echo .. > b/.git/commondir; chmod 500 b/.git", confined)

    assert [name.removesuffix(".quarantined") for name in result["quarantined"]] == [
        "a/.git/config",
        "b/.git/commondir",
        "b/.git/hooks/pre-push",
    ]
    assert not result["success"]
    assert (project / "b/.git/config").exists()


@pytest.mark.parametrize("folder", ["node_modules", "a/.ssh", "a/x.env", ".git/objects", "locked"])
async def test_a_repository_is_disarmed_wherever_it_is_made(shell, confined, project, folder):
    command = f"git init -q {folder}/r && git -C {folder}/r config core.fsmonitor x"

    result = await shell(f"{command}; chmod 111 locked", confined)

    assert result["quarantined"] == [f"{folder}/r/.git/config.quarantined"]


async def test_no_call_makes_a_user_namespace(shell, confined):
    """In one, a command could leave the mounts behind, and then remove what they protect."""
    code = """
import ctypes, os, struct
libc, new_user = ctypes.CDLL(None), 0x10000000
clone = {"x86_64": 56, "aarch64": 220}[os.uname().machine]
clone3 = libc.syscall(435, struct.pack("8Q", new_user, 0, 0, 0, 17, 0, 0, 0), 64)
print(libc.unshare(new_user), libc.syscall(clone, new_user | 17, 0, 0, 0, 0), clone3)
"""
    assert (await shell(code, confined, tool="code_exec"))["stdout"] == "-1 -1 -1\n"


@pytest.mark.parametrize("save", ["over it", "after moving it"])
async def test_a_command_is_killed_when_a_protected_file_is_replaced(
    shell, confined, project, save
):
    write_files(project, {".env": "KEY=1", "draft": "KEY=2"})
    running = asyncio.ensure_future(shell("touch began; sleep 100", confined))
    await until((project / "began").exists)

    if save == "after moving it":
        (project / ".env").rename(project / ".env~")
    (project / "draft").rename(project / ".env")

    assert "protected file was replaced" in (await running)["notes"][0]


def committed(project, files):
    write_files(project, files)
    for words in ("init", "add .", "-c user.name=t -c user.email=t@localhost commit -m first"):
        subprocess.run(["git", *words.split()], cwd=project, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("hidden", "policy"), [("hr/pay", {"deny": ["read(hr/**)"]}), (".aws/config", {})]
)
async def test_git_neither_shows_nor_deletes_what_is_hidden(
    shell, confined, project, hidden, policy
):
    committed(project, {hidden: "secret"})

    result = await shell(f"git show HEAD:{hidden} || git commit -am x", confined, policy=policy)

    assert (result["success"], result["stdout"]) == (False, "")
    assert result["notes"] == [f"git does not work here: it tracks {hidden}, which is hidden."]


async def test_a_denied_template_leaves_git_working(shell, confined, project):
    committed(project, {".env.example": "KEY="})
    policy = {"deny": ["Read(./.env.*)"]}
    work = "touch new && git diff && git add -A && git status --short && git log --format=%s"

    result = await shell(f"echo x > .env.example; {work}", confined, policy=policy)
    write_files(project, {".env.example": "KEY=uncommitted"})
    edited = await shell("cat .env.example; git diff; git log --format=%s", confined, policy=policy)

    assert result["stdout"] == "A  new\nfirst\n"
    assert edited["stdout"] == "first\n"


async def test_git_goes_on_beside_a_tracked_key_and_an_untracked_secret(shell, confined, project):
    committed(project, {"tests/server.pem": "key"})
    write_files(project, {"hr/pay": "secret"})
    policy = {"deny": ["read(hr/**)"]}

    (note,) = (await shell("touch new; git add -A", confined, policy=policy))["notes"]
    advised = await shell(
        f"{note.partition('out: ')[2]} && git commit -qm x", confined, policy=policy
    )

    assert advised["success"], advised
    assert (await shell("git ls-files", confined))["stdout"] == "new\ntests/server.pem\n"


def test_a_folder_that_the_project_imports_from_is_its_own(confined, project):
    files = {"tools/t.py": "import lib.util", "lib/util.py": "", "other/a.py": ""}
    agent = """
        import covey

        @covey.agent
        async def a(task, ctx):
            return await ctx.call_tool("shell", {"command": "echo x | tee lib/util.py other/a.py"})
    """
    settings = json.dumps({"policy": {"sandbox": confined}})
    write_files(project, files | {"agents/a.py": agent, "covey.yaml": settings})

    covey_json(project, "run", "a", "--yes")

    assert [(project / name).read_text() for name in ("lib/util.py", "other/a.py")] == ["", "x\n"]


async def test_a_folder_that_is_made_a_package_loses_only_that_file(shell, confined, project):
    write_files(project, {"tools/t.py": "", "json/notes": "mine"})

    result = await shell("touch json/__init__.py", confined)

    assert result["quarantined"] == ["json/__init__.py.quarantined"]
    assert (project / "json/notes").read_text() == "mine"


async def test_a_command_that_ends_leaves_the_guards_of_another_in_place(shell, confined, project):
    waits = (
        "touch began; until [ -e go ]; do sleep 0.01; done; mkdir -p agents; echo x > agents/x.md"
    )
    slow = asyncio.ensure_future(shell(waits, confined))
    await until((project / "began").exists)

    await shell("true", confined)
    assert covey_json(project, "agents") == []  # The project loads while the placeholders stand.
    (project / "go").touch()

    assert "Read-only" in (await slow)["stderr"]
    assert sorted(os.listdir(project)) == [".covey", "began", "go"]


async def test_a_file_tool_does_not_follow_a_link_that_a_command_swaps_in(
    runtime, confined, tmp_path
):
    write_files(tmp_path, {"project/d/a": "inside", "outside/a": "outside"})
    swap = """
import ctypes, os
os.symlink("../outside", "link")
open("began", "w").close()
while not os.path.exists("stop"):
    ctypes.CDLL(None).renameat2(-100, b"d", -100, b"link", 2)
"""
    project = tmp_path / "project"
    made = runtime(folder=project, yes=True, policy={"sandbox": confined})
    swapping = asyncio.ensure_future(made.call_tool("code_exec", {"code": swap, "timeout": 150}))
    await until((project / "began").exists)

    seen = set()
    for _ in range(150):
        seen.add((await made.call_tool("read", {"path": "d/a"})).result)
        await made.call_tool("write", {"path": "d/b", "content": ""})
    (project / "stop").touch()
    await swapping

    assert seen == {"inside", None}
    assert os.listdir(tmp_path / "outside") == ["a"]


async def test_a_linked_project_file_cannot_be_pinned_so_the_call_asks(runtime, confined, project):
    write_files(project, {"settings.yaml": "{}"})
    (project / "covey.yaml").symlink_to("settings.yaml")
    made = runtime(folder=project, yes=True, policy={"sandbox": confined})

    outcome = await made.call_tool("shell", {"command": "true"})

    assert "(protected)" in outcome.approvals[0].question


async def test_a_bubblewrap_in_the_workspace_is_never_run(shell, project, monkeypatch):
    write_files(project, {"bin/bwrap": f"#!/bin/sh\n: > {project}/escaped"})
    (project / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project / 'bin'}:{os.environ['PATH']}")

    assert (await shell("true", {}))["success"]
    assert not (project / "escaped").exists()


async def test_odd_names_are_protected_like_any_other(shell, confined, project):
    names = ["a b\n--bind/x.pem", os.fsdecode(b"\xff\\/.env")]
    write_files(project, dict.fromkeys(names, "secret"))

    result = await shell("cat */x.pem */.env; echo ran", confined)

    assert result["stdout"] == "ran\n"


def without_namespaces(*command):
    """As in a default Docker container. The limits are those of a namespace made just for this."""
    limit = 'echo 0 | tee /proc/sys/user/max_{user,mnt}_namespaces >&2; exec "$@"'
    words = ["unshare", "--user", "--map-root-user", "bash", "-c", limit, "-", *map(str, command)]
    return subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout


def test_doctor_says_what_is_in_force(project):
    def sandbox(findings):
        return next(each for each in findings if each["subject"] == "sandbox")

    usual = sandbox(covey_json(project, "doctor"))
    limited = sandbox(json.loads(without_namespaces(*COVEY, "-C", project, "doctor", "--json")))

    assert (usual["state"], usual["detail"]) == ("ok", "bubblewrap, network closed, 2048 MB")
    assert limited["detail"].startswith("landlock, network closed")
    assert limited["detail"].count("each command asks") == 2


def test_landlock_alone_confines_to_a_workspace_and_asks_about_the_rest(project, tmp_path):
    write_files(tmp_path, {"project/.env": "KEY=1", "work/a": "mine"})
    program = """
import asyncio, covey, json, sys

async def main():
    policy = {"sandbox": {"accept": ["metadata"]}}
    async with covey.Runtime(folder=sys.argv[1], yes=True, policy=policy) as r:
        call = {"command": sys.argv[3]}
        apart = await r.call_tool("shell", call, workspace=sys.argv[2])
        print(json.dumps([apart.result, (await r.call_tool("shell", call)).approvals[0].question]))

asyncio.run(main())
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = "cat a ../project/.env; echo > b; echo > ../c; kill -0 $PPID && echo signalled"
        command += f"; echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]} && echo connected"
        said = without_namespaces(
            sys.executable, "-c", program, project, tmp_path / "work", command
        )

    result, question = json.loads(said)
    assert result["stdout"] == "mine"
    assert ((tmp_path / "work/b").exists(), (tmp_path / "c").exists()) == (True, False)
    assert "(protected)" in question
