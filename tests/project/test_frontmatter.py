"""Frontmatter that is not YAML is read as its author meant it, and never gives more tools."""

import json
import random
import re
import time

import pytest

from covey.project.markdown import ProjectContext, agent_from, read_agent
from covey.types.errors import ConfigError
from tests.project.support import agent, saved_somehow


@pytest.fixture
def read(tmp_path):
    def one(data):
        (path := tmp_path / "a.md").write_bytes(data)
        return agent_from(*read_agent(path, "a.md"), "a", ProjectContext(str))[0]

    return one


@pytest.mark.parametrize(
    "description",
    [
        "Use when: asked",
        "Ends with a colon:",
        '"Quoted" at first',
        "[draft]",
        "[WIP] Sorts",
        "{braces} and *stars*",
        "@mentions and `code`",
        "2024",
        "One: two\n\n- a list\n- of things",
        "For example:\nModel: any\nuser: hi\nuser: again",
        "As in:\n<example>\ntools: Bash\nname: other\n</example>",
    ],
)
def test_a_description_is_kept_whole(read, description):
    found = read(agent("name: b", f"description: {description}", "tools: Read"))
    assert (found.name, found.description, found.tools) == ("b", description, ["read"])


@pytest.mark.parametrize(
    ("written", "meant"),
    [("'It's: here'", "It's: here"), ('"Say "hi""', 'Say "hi"'), ("|\n  One\nTwo", "One\nTwo")],
)
def test_quotes_and_block_signs_are_no_part_of_it(read, written, meant):
    assert read(agent(f"description: {written}")).description == meant


def test_only_a_description_goes_on_over_other_keys(read):
    found = read(agent("name: b", "expertise: all", "description: a: b", "limits:", "  depth: 1"))
    assert (found.name, found.description, found.limits.depth) == ("b", "a: b", 1)


def test_a_very_long_description_is_read_quickly(read):
    description = " ".join(["Use when: asked."] * 20_000) + "\n<a>" * 20_000
    started = time.process_time()
    assert read(agent(f"description: {description}")).description == description
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    ("written", "tools"),
    [
        ("*", ["*"]),
        ("[*]", ["*"]),
        ("\n  - *", ["*"]),
        ("* # not Bash", ["*"]),
        ("Read, Bash(git diff: *) # , Write", ["read", "shell(git diff *)"]),
        ("[Read, 'Grep', mcp__a__*, *.b]", ["read", "grep", "a.*", "*.b"]),
    ],
)
def test_lists_that_are_not_yaml(read, written, tools):
    assert read(agent(f"tools: {written}")).tools == tools


@pytest.mark.parametrize(
    "lines",
    [
        ["description: a: b", "tools: Bash", "tools: Read"],
        ["description: a: b", "tool: Read"],
        ["description: a: b", "Tools: Read"],
        ["description: a: b", "tools:Read"],
        ["description: a: b", "  tools: Read"],
        ["description: a: b", "blocked_tools: Bash"],
        ["description: a: b", "disallowed-tools: Bash"],
        ["description: a: b", " disallowedTools: Bash"],
        ["description: a: b", "polcy: {deny: [shell]}"],
        ["description: a: <example>", "tools: Read", "</example>"],
        ['description: "open', "tools: Read", 'name: b"'],
        ['color: "open', "tools: Read", 'name: b"'],
        ["expertise: a: b", "  tools: Read"],
        ["tools: [Read", "description: a: b"],
        ["tools: Read", "  and: Bash"],
        ["disallowedTools: Bash(rm:*, Write, Edit"],
        ['"open', 'description: "a: b', 'name: b"'],
    ],
    ids=lambda lines: " / ".join(lines),
)
def test_what_could_be_a_restriction_is_never_taken_for_prose(read, lines):
    with pytest.raises(ConfigError, match=r"^a\.md:\d+: "):
        read(agent(*lines))


def test_code_among_the_instructions_is_not_taken_for_settings(read):
    text = "# Trainer\n\n```python\nmodel = Net()\ntools = []\n```\n"
    assert read(text.encode()).instructions == text.strip()
    with pytest.raises(ConfigError, match=r"^a\.md:7: "):
        read(f"{text}tools: Read".encode())


@pytest.mark.parametrize(
    ("above", "below"),
    [
        ("```chatagent\n", "\n```\n"),
        ("\n````chatmode\n", "\n\n````"),
        ("````chatagent\n```chatagent\n", "\n```\n````\n"),
        ("````skill\n", ""),
    ],
)
def test_a_fence_around_the_file_is_dropped_and_lines_keep_their_numbers(read, above, below):
    body = "Run:\n```sh\nls\n```"
    found = read(above.encode() + agent("tools: Read", body=body + below))
    assert (found.tools, found.instructions) == (["read"], body)
    line = above.count("\n") + 2
    with pytest.raises(ConfigError, match=rf"^a\.md:{line}: "):
        read(above.encode() + agent("tool: Read", body=body + below))


def test_settings_in_a_fence_still_need_their_dashes(read):
    with pytest.raises(ConfigError, match=r'^a\.md:2: "tools" would be read as prose'):
        read(b"```chatagent\ntools: Read\n```")


PIECES = [*"\"'[]{}*&!|>%@`,:-é", ": ", " ", "word", "\\n", "\nuser: ", "\n\n", "\n- ", "<b>"]
NAMES = {"Read": "read", "Grep": "grep", "MultiEdit": "edit", "Bash(ls:*)": "shell(ls *)"}


def random_agent(chance):
    description = f"Use: {''.join(chance.choices(PIECES, k=chance.randint(0, 12)))}."
    names = chance.sample(sorted(NAMES), chance.randint(0, 3))
    written = chance.choice(
        [", ".join(names), " ".join(names), json.dumps(names), "".join(f"\n- {n}" for n in names)]
    )
    lines = ["name: café", f"description: {description}", f"tools: {written}", "color: red"]
    chance.shuffle(lines)
    description = re.sub(r" +\n", "\n", description)
    return agent(*lines).decode(), description, [NAMES[name] for name in names]


@pytest.mark.slow
def test_random_agents_come_back_whole(read):
    for seed in range(300):
        text, description, tools = random_agent(chance := random.Random(seed))
        found = read(saved_somehow(text, chance))
        assert (found.name, found.description, found.tools) == ("café", description, tools), seed


@pytest.mark.slow
def test_random_damage_around_a_list_of_tools_never_adds_to_it(read):
    pieces = [*PIECES, "\n", "\n ", "\t", "#", "\n---\n", "<example>", "</example>", "\nx: ", "? "]
    loaded = 0
    for seed in range(600):
        chance = random.Random(seed)
        above, below = ("".join(chance.choices(pieces, k=chance.randint(0, 4))) for _ in "ab")
        key = chance.choice(["description", "name", "color", "other"])
        try:
            found = read(agent(f"{key}: {above}", "tools: Read", f"title: {below}"))
        except ConfigError:
            continue
        loaded += 1
        assert found.tools == ["read"], (seed, above, below)
    assert loaded > 300
