import json
import os
import subprocess
import sys

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.examples.support import policy_with, results
from tests.tools.web.sites import serving

pytestmark = pytest.mark.usefixtures("no_real_models")

CONTACT = "Example tests@example.com"
PAGE = "<title>EDGAR APIs</title><p>Filings are at /submissions/CIK##########.json, in ten digits."
FILINGS = {
    "name": "Example Corp",
    "filings": {"recent": {"filingDate": ["2031-02-03"], "form": ["10-K"]}},
}
CLIENT = """\
import argparse
import json
from urllib.request import Request, urlopen


def filings(cik, user_agent, base_url):
    url = f"{base_url}/submissions/CIK{cik}.json"
    with urlopen(Request(url, headers={"User-Agent": user_agent})) as response:
        company = json.load(response)
    recent = company["filings"]["recent"]
    return [company["name"], *map(" ".join, zip(recent["filingDate"], recent["form"]))][:11]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cik", type=int)
    parser.add_argument("--user-agent", required=True)
    parser.add_argument("--base-url", required=True)
    print(*filings(**vars(parser.parse_args())), sep="\\n")
"""
TESTS = f"""\
import io
import unittest
from unittest.mock import patch

import edgar


class FilingsTest(unittest.TestCase):
    def test_the_number_has_ten_digits(self):
        with patch("edgar.urlopen", return_value=io.StringIO({json.dumps(FILINGS)!r})) as opened:
            edgar.filings(42, "tests", "http://stand-in")
        self.assertIn("CIK0000000042", opened.call_args.args[0].full_url)
"""
RUN_TESTS = call(
    "code_exec", code="import sys, unittest; sys.path.insert(0, 'out'); unittest.main('test_edgar')"
)
PLAN = [
    {"id": "api", "description": "Research the API.", "agent": "covey:researcher"},
    {"id": "client", "description": "Write it.", "agent": "covey:coder", "depends_on": ["api"]},
]
SOUND = {"correctness": 1, "completeness": 1, "clarity": 1, "verdict": "APPROVE"}
REVIEW = {"justification": "Tested.", "quality_score": 0.9, "approved": True, "answer": "See out/."}


def team():
    return {
        "covey:planner": [{"subtasks": PLAN}],
        "covey:researcher": [
            call("web_search", query="SEC EDGAR API"),
            lambda request: call("web_fetch", url=json.loads(request.messages[-1].text)[0]["url"]),
            lambda request: request.messages[-1].text,
        ],
        "covey:coder": [
            [
                call("write", path="out/edgar.py", content=CLIENT),
                call("write", path="out/test_edgar.py", content=TESTS),
                RUN_TESTS,
            ],
            [call("edit", path="out/edgar.py", old="{cik}", new="{cik:010}"), RUN_TESTS],
            "The client is out/edgar.py, and its test passes.",
        ],
        "covey:critic": [SOUND, SOUND],
        "covey:reviewer": [REVIEW],
    }


@pytest.fixture
def site(monkeypatch):
    """Stands in for a search service, the SEC's pages and its API."""
    with serving() as site:
        found = {"title": "EDGAR APIs", "url": site.put(PAGE, path="/apis"), "content": "Filings"}
        site.put({"results": [found]}, "application/json", path="/search")
        site.put(FILINGS, "application/json", path="/submissions/CIK0000320193.json")
        monkeypatch.setenv("SEARXNG_URL", site.url)
        yield site


def fill_in_contact(project):
    settings = (project / "covey.yaml").read_text().replace("YOUR NAME YOUR@EMAIL", CONTACT)
    (project / "covey.yaml").write_text(settings.replace("# web", "web").replace("#   ", "  "))


@pytest.mark.slow
async def test_the_research_leads_to_a_client_that_works(example, site, any_backend):
    project = example("research")
    fill_in_contact(project)
    model, policy = (
        ScriptedModel(team(), output_usd=1),
        policy_with(project, any_backend, site.rule),
    )

    async with covey.Runtime.load(project, model=model, policy=policy) as runtime:
        outcome = await runtime.run("research", (project / "task.md").read_text())
        while outcome.approvals and any_backend.get("accept"):
            assert "untrusted text" in outcome.approvals[0].question
            outcome = await runtime.approve(outcome.approvals[0].id)

    assert (outcome.status, outcome.result["answer"]) == ("completed", "See out/.")
    assert [*outcome.result["result"]] == ["api", "client"]
    briefing = next(each for each in model.requests if each.agent == "covey:coder").messages[0]
    assert "in ten digits" in briefing.text
    _, _, red, _, green = (each.text for each in results(model, "covey:coder"))
    verdicts = [json.loads(run)["stderr"].splitlines()[-1] for run in (red, green)]
    assert verdicts == ["FAILED (failures=1)", "OK"]
    model.assert_done()

    command = ["out/edgar.py", "320193", "--user-agent", CONTACT, "--base-url", site.url]
    direct = os.environ | {"no_proxy": "*"}
    printed = subprocess.check_output(
        [sys.executable, *command], cwd=project, env=direct, text=True
    )
    assert printed == "Example Corp\n2031-02-03 10-K\n"
    assert [each.headers["User-Agent"] for each in site.requests] == [CONTACT] * 3
