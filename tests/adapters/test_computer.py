"""Computer use on a screen of the user's own, which needs no browser."""

import sys
from contextlib import asynccontextmanager
from typing import get_args

import pytest

import covey
from covey.adapters import BrowserAgent, ComputerAgent
from covey.testing import ScriptedModel, call
from covey.testing.conformance import Basics, Streams, Structured
from tests.adapters.support import Emulated
from tests.emulator import Say, computer

CLAUDE = "anthropic/claude-sonnet-5-6"
ALLOWED = {"allow": ["computer.*"]}


class Desktop:
    def __init__(self):
        self.log = []

    @asynccontextmanager
    async def open(self):
        self.log.append("open")
        try:
            yield self
        finally:
            self.log.append("close")

    async def screenshot(self):
        return b"\x89PNG\r\n" + repr(self.log).encode()

    def __getattr__(self, name):
        async def act(*arguments):
            if "Bad" in arguments:
                raise ValueError("no such key")
            self.log.append((name, *arguments))

        return act


def at(emulator):
    paths = {"anthropic": "", "openai": "/v1", "lab": "/v1"}
    return {
        "providers": {name: {"base_url": emulator.url + path} for name, path in paths.items()},
        "api_keys": dict.fromkeys(paths, "none"),
    }


class TestComputerUse(Emulated, Basics, Streams, Structured):
    def settings(self):
        return {"model": CLAUDE, **at(self.emulator)}

    def make(self, brain):
        return ComputerAgent(screen=Desktop().open)

    def make_structured(self, brain):
        return ComputerAgent(screen=Desktop().open, output={"type": "object"})


@pytest.mark.parametrize(
    ("model", "prefix"),
    [
        (CLAUDE, "computer."),
        ("anthropic/claude-haiku-4-5", "computer__"),
        ("openai/gpt-6.2-sol", "computer__"),
        ("lab/qwen3-vl", "computer__"),
    ],
)
async def test_any_model_drives_it_and_sees_the_screen(runtime, emulator, model, prefix):
    desktop = Desktop()
    calls = [(f"{prefix}double_click", {"coordinate": [3, 4]}), (f"{prefix}screenshot", {})]
    emulator.script(Say(calls=calls), "Done.")
    rt = runtime(ComputerAgent(screen=desktop.open), model=model, policy=ALLOWED, **at(emulator))

    assert (await rt.run("computer")).result == "Done."

    last = emulator.requests[-1]
    assert (last.tools == [computer.TOOLSET]) is (model == CLAUDE)
    assert last.messages[-1].files == ["image/png"]
    assert desktop.log == ["open", ("move", 3, 4), ("click", "left", 2), "close"]


@pytest.mark.slow
async def test_its_tools_are_those_of_the_sdks_toolset(runtime):
    model = ScriptedModel(["Done."])
    await runtime(ComputerAgent(screen=Desktop().open), model=model).run("computer")
    tools = {tool.name.removeprefix("computer__"): tool for tool in model.requests[0].tools}
    toolset = tools["key"].toolset

    import anthropic.types  # Here, since it takes a second that other tests need not wait for.

    members = set(get_args(anthropic.types.ComputerMemberName))
    assert tools.keys() | toolset["configs"].keys() == members == computer.MEMBERS
    for name, tool in tools.items():
        shape = getattr(anthropic.types, f"Computer{name.title().replace('_', '')}Input")
        required = {key for key, field in shape.model_fields.items() if field.is_required()}
        assert tool.parameters["properties"].keys() == shape.model_fields.keys()
        assert set(tool.parameters.get("required", ())) == required


async def test_a_desktops_keys_ask_and_are_not_pressed_blindly_after_a_wait(runtime):
    desktop = Desktop()
    model = ScriptedModel([call("computer.screenshot"), call("computer.key", text="Return"), "No."])
    rt = runtime(ComputerAgent(screen=desktop.open), model=model)

    waiting = await rt.run("computer")
    assert (waiting.approvals[0].tool, desktop.log) == ("computer.key", ["open", "close"])
    await rt.approve(waiting.approvals[0].id)

    assert "the screen may have changed" in model.requests[-1].messages[-1].text
    assert desktop.log == ["open", "close"] * 2


async def test_a_budget_stops_it_before_it_is_overshot(runtime, emulator):
    emulator.script(Say("Done.", usage=(700, 30)))
    rt = runtime(ComputerAgent(screen=Desktop().open), model=CLAUDE, **at(emulator))

    stopped = await rt.run("computer", budget={"tokens": 100})
    assert (stopped.error.kind, emulator.requests) == ("budget", [])
    used = (await rt.resume(stopped.run, budget={"tokens": 100_000})).usage

    assert (used.input_tokens, used.output_tokens) == (700, 30)


async def test_no_key_stays_down(runtime):
    desktop = Desktop()
    rt = runtime(ComputerAgent(screen=desktop.open), policy=ALLOWED)

    keys = [{"action": "key", "text": text} for text in ("ctrl++", "alt+Bad")]
    outcome = await rt.run("computer", input=keys)

    assert (outcome.status, outcome.result) == ("failed", ["Done."])
    assert [entry[1:] for entry in desktop.log[1:-1]] == [
        *[("ctrl", True), ("+", True), ("+", False), ("ctrl", False)],
        *[("alt", True), ("alt", False)],
    ]


async def test_without_playwright_the_error_says_what_to_install(runtime, monkeypatch):
    monkeypatch.setitem(sys.modules, "playwright.async_api", None)

    outcome = await runtime(BrowserAgent(), model=ScriptedModel()).run("browser")

    assert "pip install playwright" in outcome.error.message


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"url": "file:///notes.txt"}, "is not a web address"),
        ({"private_hosts": ["*.lan"]}, "should be a host"),
        ({"screen": Desktop()}, "should be a function"),
        ({"screen": Desktop().open, "url": "http://localhost"}, "not both"),
        ({"tools": []}, "takes no tools="),
    ],
)
def test_mistakes_show_where_it_is_written(settings, problem):
    with pytest.raises(covey.ConfigError, match=problem):
        ComputerAgent(**settings)
