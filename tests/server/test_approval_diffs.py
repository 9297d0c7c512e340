import covey
from covey.testing import ScriptedModel, call
from tests.server.test_pages import HOSTILE, look
from tests.support import write_files


async def test_a_write_is_compared_with_its_file_unless_that_is_kept_from_agents(serve, tmp_path):
    write_files(tmp_path, {"a.txt": "kept\nwas here\n", "hr/pay.txt": "salaries\n"})
    content = f"kept\n{HOSTILE}\u202e\n"
    calls = [call("write", path=path, content=content) for path in ("a.txt", "hr/pay.txt")]
    agent = covey.ModelAgent("writer", tools=["write"], model=ScriptedModel([calls]))
    served = await serve(agent, folder=tmp_path, policy={"deny": ["read(hr/**)"]})
    run = await served.run("writer")

    for path in ("/approvals", f"/runs/{run['run']}"):
        page = await look(served, path)
        assert f"kept-was here+{HOSTILE}U+202E" in page.text
        assert page.values("class", "div").count("removed") == 1
        assert "is not shown" in page.text
        assert "salaries" not in page.text
        assert "xss" not in [tag for tag, _ in page.elements]
