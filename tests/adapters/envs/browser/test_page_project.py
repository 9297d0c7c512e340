"""What the page says when the project's files are edited, or are broken."""

import sys

import pytest
from playwright.async_api import expect

import covey
from covey.testing import ScriptedModel
from tests.server.browser import visiting
from tests.server.support import serving
from tests.support import ROOT, write_files

pytestmark = pytest.mark.framework

CLERK = "---\ntools: [{}]\n---\nHelp."
TOOL = "import covey, shop_rates\n@covey.tool\ndef {}() -> int:\n    return shop_rates.CENTS"
FILES = {
    "agents/clerk.md": CLERK.format("refund"),
    "tools/shop.py": TOOL.format("refund"),
    "shop_rates.py": "CENTS = 5",
}


@pytest.fixture(autouse=True)
def _reloads_quickly(monkeypatch):
    monkeypatch.setattr("covey.server.service.RELOAD_SECONDS", 0.05)


def project(folder, files):
    """Its model answers with the names of the tools that it was given."""
    model = ScriptedModel(lambda request: " ".join(t.name for t in request.tools), output_usd=1000)
    return serving(covey.Runtime.load(write_files(folder, files), model=model))


async def test_an_edit_never_leaves_an_agent_without_its_tool(tmp_path):
    server = f'{{command: "{sys.executable}", args: ["{ROOT}/tests/tools/mcp_server.py"]}}'
    files = FILES | {"covey.yaml": f"mcp_servers: {{calc: {server}}}"}
    async with project(tmp_path, files) as served, visiting(served, "/") as page:
        banner = page.locator("#notices")
        for wrong, meant in (("refnd", "refund"), ("calc.verdit", "calc.verdict")):
            write_files(tmp_path, {"agents/clerk.md": CLERK.format(wrong)})
            said = f'agents/clerk.md:2 unknown tool "{wrong}". Did you mean "{meant}"?'
            await expect(banner).to_contain_text(said)
            assert (await served.run("clerk"))["result"] == "refund"

        write_files(tmp_path, FILES | {"tools/shop.py": TOOL.format("pay_back")})
        await expect(banner).to_contain_text('agents/clerk.md:2 unknown tool "refund"')
        refused = await served.post("/runs", {"agent": "clerk"}, status=400)
        assert 'unknown tool "refund"' in refused["error"]["message"]

        write_files(tmp_path, {"agents/clerk.md": CLERK.format("pay_back")})
        await expect(banner).not_to_contain_text("mistake")
        assert (await served.run("clerk"))["result"] == "pay_back"


async def test_an_edited_helper_module_asks_for_a_restart(tmp_path):
    async with project(tmp_path, FILES) as served, visiting(served, "/") as page:
        write_files(tmp_path, {"shop_rates.py": "CENTS = 500"})
        said = "Restart the server to use the changes to shop_rates.py."
        await expect(page.locator("#notices")).to_have_text(said)


async def test_health_tools_and_agents_show_what_is_broken(tmp_path):
    files = {
        "covey.yaml": "mcp_servers: {tracker: {command: no-such-program}}",
        "agents/broken.md": "---\ntemperature: 9\n---\nHelp.",
        "agents/ported.md": CLERK.format("Read, NoSuchTool"),
    }
    async with project(tmp_path, files) as served, visiting(served, "/project/health") as page:
        problems = page.get_by_role("row").filter(has=page.locator(".failed"))
        await expect(problems).to_contain_text(["agents/broken.md:2: temperature", "mcp tracker"])
        await page.get_by_role("link", name="Tools", exact=True).click()
        await expect(page.locator("main .notice")).to_contain_text("no-such-program")
        await page.get_by_role("link", name="Agents", exact=True).click()
        await expect(page.locator("main .notice")).to_contain_text('unknown tool "NoSuchTool"')


async def test_a_run_stopped_by_its_agents_budget_names_the_file(tmp_path):
    agent = "---\ntools: [read]\nbudget: {{usd: {}}}\n---\nHelp."
    async with project(tmp_path, {"agents/thrifty.md": agent.format(0.001)}) as served:
        await served.run("thrifty", id="r")
        async with visiting(served, "/runs/r") as page:

            async def resume(dollars):
                await page.get_by_text("Resume…").click()
                await page.get_by_label("Budget in dollars").fill(dollars)
                await page.get_by_label("Budget in dollars").press("Enter")

            await resume("5")
            await expect(page.locator(".facts")).to_contain_text("$5.00")
            failure = page.locator("[data-key=error]")
            await expect(failure).to_contain_text("Raise it in agents/thrifty.md, and resume.")

            write_files(tmp_path, {"agents/thrifty.md": agent.format(1), "agents/new.md": "Hi."})
            while "new" not in [each["name"] for each in await served.get("/agents")]:
                await page.reload()
            await resume("6")
            await expect(page.locator(".prose")).to_have_text("read")
