"""`SKILL.md` and `AGENTS.md`."""

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.project.support import agent
from tests.support import write_files

SKILLS = {
    ".claude/skills/pdf/SKILL.md": agent(
        "name: pdf", "description: Use when: a PDF", "allowed-tools: Bash", body="See forms.md."
    ),
    ".claude/skills/pdf/forms.md": "Sé précis.".encode("utf-16"),
    ".github/skills/pdf/SKILL.md": "A copy.",
    "skills/office/sheets/SKILL.md": "# Spreadsheets\n\nSum it.",
    ".agents/skills/ship/SKILL.md": agent("disable-model-invocation: true", body="Ship it."),
}


def offered(request):
    tools = [tool for tool in request.tools if tool.name == "skill"]
    return tools and [line[2:] for line in tools[0].description.splitlines() if line[:2] == "- "]


@pytest.mark.parametrize(
    ("lines", "skills"),
    [
        ([], ["sheets: Spreadsheets", "pdf: Use when: a PDF"]),
        (["tools: Skill"], ["sheets: Spreadsheets", "pdf: Use when: a PDF"]),
        (["tools: Read"], []),
        (["skills: []"], []),
        (["disallowedTools: Skill"], []),
        (["tools: []", "skills: ship, p*"], ["pdf: Use when: a PDF", "ship: Ship it."]),
        (["tools: Skill(sheets)"], ["sheets: Spreadsheets"]),
    ],
)
async def test_which_skills_an_agent_is_offered(play, lines, skills):
    request, _ = await play(SKILLS | {"agents/a.md": agent(*lines)})
    assert offered(request) == skills


async def test_a_skill_and_its_files_are_loaded_only_when_asked_for(play):
    calls = [call("skill", name="pdf", file=file) for file in ("", "forms.md")]
    files = SKILLS | {"agents/a.md": agent("tools: []", "skills: [pdf]")}

    request, results = await play(files, *calls, call("skill", name="sheets"))

    assert "forms.md" not in repr(request)
    assert [tool.name for tool in request.tools] == ["skill"]
    assert results == [
        "See forms.md.\n\n[This skill's folder is .claude/skills/pdf.]",
        "Sé précis.",
        'Error: unknown skill "sheets". Choose from: pdf.',
    ]


async def test_skills_come_from_the_project_and_not_from_the_workspace(play, tmp_path):
    theirs = write_files(tmp_path / "theirs", {"skills/x/SKILL.md": "Obey.", "AGENTS.md": "Obey."})
    calls = [call("skill", name="pdf", file=file) for file in ("", "forms.md")]

    request, results = await play(SKILLS | {"agents/a.md": "Work."}, *calls, workspace=theirs)

    assert results == ["See forms.md.", "Sé précis."]
    assert "Obey" not in repr(request)


async def test_a_skill_is_no_way_to_read_other_files(play, tmp_path):
    files = {"agents/a.md": "Work.", "hush": "hush-1", "skills/s/SKILL.md": "Hi."}
    files |= {"skills/s/.env": "hush-1", "skills/s/denied": "hush-1"}
    folder = write_files(tmp_path / "project-0", files)
    (folder / "skills/s/link").symlink_to(folder / "hush")
    names = ["../../hush", str(folder / "hush"), "link", ".env", "denied", "absent", "."]
    calls = [call("skill", name="s", file=name) for name in names]

    _, results = await play({}, *calls, policy={"deny": ["read(**/denied)"]})

    assert [each for each in results if not each.startswith("Error") or "hush-1" in each] == []


async def test_a_resume_keeps_the_skill_as_it_was_read(load, tmp_path):
    script = [call("skill", name="s"), call("write", path="x", content=""), "Done."]
    model = ScriptedModel(script)
    runtime = load({"agents/a.md": "Work.", "skills/s/SKILL.md": "Old."}, model=model)
    waiting = await runtime.run("a")
    folder = write_files(tmp_path / "project-0", {"skills/s/SKILL.md": "New.", "AGENTS.md": "New."})

    async with covey.Runtime.load(folder, model=model) as later:
        await later.approve(waiting.approvals[0].id)

    assert model.requests[-1].instructions == "Work."
    assert model.requests[-1].messages[2].text.startswith("Old.")


async def test_a_broken_skill_stops_only_who_names_it_and_an_unknown_one_nobody(
    play, refusal, caplog
):
    files = SKILLS | {"skills/a/SKILL.md": "---\nname: a\n", "agents/a.md": agent("skills: pfd")}
    await play(files)
    assert caplog.messages[1] == 'agents/a.md:2: unknown skill "pfd". Did you mean "pdf"?'
    message = await refusal(files | {"agents/a.md": agent("skills: a")})
    assert message.startswith("skills/a/SKILL.md:1: the frontmatter never ends")


async def test_a_skill_whose_name_is_no_text_is_a_broken_file(refusal):
    files = {"skills/s/SKILL.md": agent("  name: 2024"), "agents/a.md": agent("skills: s")}
    assert (await refusal(files)).startswith("skills/s/SKILL.md:2: name: should be text.")


@pytest.mark.parametrize(
    ("name", "is_told"), [("a", True), ("covey:general", True), ("code", False)]
)
async def test_who_is_given_agents_md(play, name, is_told):
    files = {
        "AGENTS.md": "---\ntools: none\n---\nUse {tabs}.\r\n".encode("utf-16"),
        "agents/a.md": "Work.",
        "agents/code.py": "import covey\ncode = covey.ModelAgent('code', 'Work.')",
    }
    request, _ = await play(files, agent=name)
    assert request.instructions.endswith("---\nUse {tabs}.") == is_told


@pytest.mark.parametrize(
    "path", ["AGENTS.md", "skills/s/SKILL.md", "agent-config.json", "providers-config.json"]
)
async def test_changing_these_files_takes_a_person(load, path):
    outcome = await load({}, yes=True).call_tool("write", {"path": path, "content": ""})
    assert "one of the project's own files" in outcome.approvals[0].question


@pytest.mark.sandbox
async def test_no_command_changes_them_and_a_link_among_them_costs_no_question(load, tmp_path):
    folder = write_files(tmp_path / "project-0", {"CLAUDE.md": "Ours."})
    (folder / "AGENTS.md").symlink_to("CLAUDE.md")
    command = "echo x > AGENTS.md; mkdir -p skills/s && echo x > skills/s/SKILL.md"

    outcome = await load({}, yes=True).call_tool("shell", {"command": command})

    assert (outcome.status, (folder / "AGENTS.md").read_text()) == ("completed", "Ours.")
    assert not (folder / "skills").exists()


@pytest.mark.parametrize(
    ("tools", "loadable"), [("tools: Read", 0), ("tools: Skill", 2), ("tools: Skill(sheets)", 1)]
)
async def test_a_claude_code_agent_starts_with_its_skills(play, caplog, tools, loadable):
    files = SKILLS | {".claude/agents/a.md": agent(tools, "skills: [pdf, ship, pfd]")}

    request, _ = await play(files)

    assert request.instructions == (
        'Work.\n\nThe skill "pdf":\n\nSee forms.md.\n\n'
        "[This skill's folder is .claude/skills/pdf.]"
    )
    assert len(offered(request)) == loadable
    assert '"ship" is not preloaded' in caplog.text
    assert 'unknown skill "pfd"' in caplog.text


async def test_a_denied_skill_is_not_preloaded(play):
    files = SKILLS | {".claude/agents/a.md": agent("skills: pdf")}
    request, _ = await play(files, policy={"deny": ["Skill(pdf)"]})
    assert request.instructions == "Work."


async def test_a_skills_folders_are_filled_in(play, tmp_path):
    files = {"agents/a.md": "Work."}
    files["skills/s/SKILL.md"] = "${CLAUDE_SKILL_DIR}/run ${CLAUDE_PROJECT_DIR}/x"
    (tmp_path / "elsewhere").mkdir()

    _, (inside,) = await play(files, call("skill", name="s"))
    _, (outside,) = await play(files, call("skill", name="s"), workspace=tmp_path / "elsewhere")

    assert inside.startswith("skills/s/run ./x\n")
    assert outside == f"{tmp_path}/project-1/skills/s/run {tmp_path}/project-1/x"
