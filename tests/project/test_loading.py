import pytest

from tests.emulator import Emulator, Say

AGENT = "---\nname: café\ntools: Read, grep\nlimits:\n  iterations: 5\n---\nSé bref.\n\nNo more.\n"


@pytest.fixture
def emulator():
    with Emulator() as emulator:
        emulator.respond = lambda _: "Done."
        yield emulator


def settings(emulator, more=""):
    return f"model: lab/m\nproviders:\n  lab:\n    base_url: {emulator.url}/v1\n{more}"


SAVED = {
    "lf": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "two boms": lambda text: f"\ufeff{text}".encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "mixed": lambda text: text.replace("\n", "\r", 1).replace("\n", "\r\n", 2).encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines first": lambda text: f"\n\n{text}".encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
async def test_files_load_as_their_lf_twins_however_they_were_saved(load, emulator, save):
    files = {
        "agents/a.md": AGENT,
        "covey.yaml": settings(emulator, "    api_key_env: LAB_KEY\n"),
        ".env": "LAB_KEY=from-the-file\nOTHER=1\n",
        "workflows/w.yaml": "orchestration:\n  flow:\n    agents:\n      - café\n",
        ".mcp.json": '{\n"mcpServers": {}\n}\n',
    }
    outcome = await load({name: save(text) for name, text in files.items()}).run("flow", "Go.")
    (request,) = emulator.requests
    assert outcome.result == "Done."
    assert request.system == "Sé bref.\n\nNo more."
    assert sorted(request.tools) == ["grep", "read"]
    assert request.headers["authorization"] == "Bearer from-the-file"


@pytest.mark.parametrize(
    ("text", "has_tools"),
    [
        ("Be brief.", True),
        ("---\nname: a\n---\nWrite agents.\n\nFor example:\n\ntools: read\n", True),
        ("---\ntools:\n---\nBe brief.", False),
        ("---\ntools: []\n---\nBe brief.", False),
        ('---\ntools: ""\n---\nBe brief.', False),
    ],
)
async def test_only_a_file_without_a_tools_key_gets_them_all(load, emulator, text, has_tools):
    await load({"agents/a.md": text, "covey.yaml": settings(emulator)}).run("a", "Go.")
    tools = emulator.requests[0].tools
    assert "write" in tools if has_tools else tools == []


@pytest.mark.parametrize(
    "name", ["agents/x/a.MD", ".claude/agents/a.md", ".github/agents/a.agent.md"]
)
async def test_agents_are_found_in_every_usual_place(load, emulator, name):
    await load({name: "Here.", "covey.yaml": settings(emulator)}).run("a", "Go.")
    assert emulator.requests[0].system == "Here."


async def test_agents_are_found_through_links_even_circular_ones(load, emulator, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "a.md").write_text("Shared.")
    (shared / "again").symlink_to(shared)
    (agents := tmp_path / "project-0/agents").mkdir(parents=True)
    (agents / "team").symlink_to(shared)
    await load({"covey.yaml": settings(emulator)}).run("a", "Go.")
    assert emulator.requests[0].system == "Shared."


async def test_the_environment_beats_dotenv_and_its_keys_stay_secret(load, emulator, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "from-the-environment")
    emulator.script(Say(calls=[("read", {"path": "notes.txt"})]))
    files = {
        "agents/a.md": "Read.",
        "notes.txt": "It is marker-secret-1.",
        "covey.yaml": settings(emulator, "    api_key_env: LAB_KEY\npolicy:\n  deny:\nbudget:\n"),
        ".env": "export LAB_KEY=from-the-file # ours\nPASSED_ON\nSHOP_TOKEN='marker-secret-1'\n",
    }
    await load(files).run("a", "Go.")
    assert emulator.requests[0].headers["authorization"] == "Bearer from-the-environment"
    assert "It is" in emulator.requests[1].messages[-1].text
    assert "marker-secret-1" not in emulator.requests[1].messages[-1].text


async def test_a_hook_counts_even_under_a_private_name(load):
    code = """
        import covey

        @covey.agent
        def a(task): return "ran"

        @covey.before
        def _guard(call): raise covey.Rejected("closed")
    """
    assert (await load({"agents/code.py": code}).run("a")).status == "rejected"


def twin(word):
    return {
        "common.py": f"WORD = '{word}'",
        "tools/words.py": f"WORD = '{word}'",
        "agents/code.py": """
            import covey, common
            from tools import words

            @covey.agent
            def a(task): return [common.WORD, words.WORD]
        """,
    }


async def test_two_projects_keep_their_own_modules(load):
    first, second = load(twin("one")), load(twin("two"))
    assert (await first.run("a")).result == ["one", "one"]
    assert (await second.run("a")).result == ["two", "two"]


async def test_a_project_cannot_borrow_a_module_from_another(load, refusal):
    load(twin("one"))
    files = {name: text for name, text in twin("two").items() if name != "common.py"}
    assert "No module named 'common'" in await refusal(files)


async def test_a_module_imported_during_a_run_stays_with_its_project(load):
    late = "import covey\n@covey.agent\ndef a(task):\n    import common\n    return common.WORD"
    assert (await load({"common.py": "WORD = 1", "agents/a.py": late}).run("a")).result == 1
    assert (await load(twin("two")).run("a")).result == ["two", "two"]
