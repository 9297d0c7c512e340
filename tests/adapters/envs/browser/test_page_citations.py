import pytest
from playwright.async_api import expect

from tests.server.browser import visiting
from tests.support.handbook import PARENTS, handbook_in, librarian

pytestmark = pytest.mark.framework


async def test_a_cited_id_leads_to_its_passage(serve, tmp_path):
    served = await serve(librarian(), **handbook_in(tmp_path / "project"))
    (cited,) = (await served.run("librarian", "parents", id="r", session="s"))["citations"]
    async with visiting(served, "/") as page:
        for path in ("/runs/r", "/conversation?session=s"):
            await page.goto(served.url + path)
            await page.get_by_role("link", name=cited["id"]).click()
            await expect(page.locator(":target")).to_contain_text(PARENTS["text"])
