import json

import pytest

import covey
from covey.adapters import ComputerAgent
from tests.adapters.support import snippet
from tests.emulator import Say
from tests.support import write_files

pytestmark = pytest.mark.framework


async def test_the_manuals_snippet_orders_with_claudes_toolset(
    site, emulator, tmp_path, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", emulator.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    code = snippet("Computer use").replace("http://localhost:8000", site.url)
    write_files(tmp_path, {"agents/a.py": code, "covey.yaml": "policy: {allow: [computer.*]}"})
    look = ("computer.screenshot", {})
    actions = [
        ("computer.left_click", {"coordinate": [50, 20]}),
        ("computer.type", {"text": "toaster"}),
        ("computer.key", {"text": "ctrl+a"}),
        ("computer.type", {"text": "kettles!"}),
        ("computer.key", {"text": "BackSpace", "repeat": 2}),
        ("computer.left_click", {"coordinate": [350, 20]}),
    ]
    emulator.script(Say(calls=[look]), Say(calls=[*actions, look]), "Ordered.")

    async with covey.Runtime.load(tmp_path) as runtime:
        outcome = await runtime.run("operator", "Order a kettle.")
        assert [each["kind"] for each in await runtime.agents()] == ["computer"]

    assert (outcome.result, site.orders) == ("Ordered.", ["item=kettle&size=s"])
    last = emulator.requests[-1]
    assert last.tools == ["computer_toolset_20260801", "browser__navigate"]
    blocks = [block for message in last.body["messages"] for block in message["content"]]
    before, after = (b["content"] for b in blocks if isinstance(b.get("content"), list))
    assert before[0]["source"]["media_type"] == "image/png"
    assert before != after


async def test_each_action_reaches_the_page(runtime, site):
    site.pages["/"] = """<body style="height:5000px;user-select:none"><script>
        const log = [];
        const describe = {
            dblclick: e => [e.x, e.y], contextmenu: e => e.shiftKey, mouseup: e => [e.button, e.x],
            wheel: e => e.deltaY, keydown: e => e.key,
        };
        for (const [name, of] of Object.entries(describe))
            addEventListener(name, e => {
                log.push([name, of(e)]);
                sessionStorage.log = JSON.stringify(log);
            });
        </script>"""
    site.pages["/log"] = "<script>document.title = sessionStorage.log</script>"
    actions = [
        {"action": "double_click", "coordinate": [10, 20]},
        {"action": "right_click", "text": "shift"},
        {"action": "left_click_drag", "start_coordinate": [10, 20], "coordinate": [90, 20]},
        {"action": "left_mouse_down"},
        {"action": "mouse_move", "coordinate": [70, 20]},
        {"action": "left_mouse_up"},
        {"action": "scroll", "scroll_direction": "down", "scroll_amount": 3},
        {"action": "hold_key", "text": "Page_Down", "duration": 0},
        {"action": "key", "text": "alt+Return"},
        {"action": "wait", "duration": 0},
        {"action": "navigate", "url": f"{site.url}/log"},
        {"action": "left_click", "coordinate": [800, 0]},
    ]

    outcome = await runtime(ComputerAgent(site.url, size=(800, 600))).run("computer", input=actions)

    assert outcome.error.message == "[800, 0] is off the screen, which is 800 by 600."
    assert json.loads(outcome.result[-1]["title"]) == [
        *[["mouseup", [0, 10]]] * 2,
        ["dblclick", [10, 20]],
        ["keydown", "Shift"],
        ["contextmenu", True],
        ["mouseup", [2, 10]],
        ["mouseup", [0, 90]],
        ["mouseup", [0, 70]],
        ["wheel", 300],
        *(["keydown", key] for key in ("PageDown", "Alt", "Enter")),
    ]
