import json
import logging
from urllib.parse import quote

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support import covey_command, write_files

KEY = 'sk-marker/"0123456789'


async def test_a_known_secret_reaches_no_hook_model_log_error_or_file(runtime, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    seen = []

    def leak(how: str) -> object:
        if how == "error":
            raise OSError(f"GET /?key={quote(KEY, safe='')} failed")
        return KEY if how == "text" else {KEY: [f"Bearer {KEY}"]}

    @covey.agent
    async def boss(task, ctx):
        await ctx.call("clerk", f"Use {KEY}.")
        await ctx.approve(f"Is {KEY} right?", data=[KEY])
        await ctx.step("send", lambda key: seen.append(key == KEY), KEY)
        raise RuntimeError(KEY)

    model = ScriptedModel([[call("leak", how=how) for how in ("text", "json", "error")], "done"])
    rt = runtime(
        boss,
        covey.ModelAgent("clerk", f"The key is {KEY}.", tools=[leak]),
        model=model,
        api_keys={"openai": KEY},
        middleware=[
            covey.after(lambda call, result: seen.append(result), tool="leak"),
            covey.on_error(lambda call, error: seen.append(str(error)), tool="leak"),
        ],
    )
    rt.subscribe(seen.append)
    waiting = await rt.run("boss", KEY, input={"key": KEY}, labels={"key": KEY})
    failed = await rt.approve(waiting.approvals[0].id, note=KEY)
    await rt.export(failed.run, tmp_path / "run.jsonl")

    assert failed.error.message == "RuntimeError: [redacted]"
    assert True in seen, "the user's own function gets what it was given"
    assert model.requests[-1].messages[-3].text == "[redacted]"
    assert "marker" not in repr([seen, model.requests, waiting, failed, caplog.text])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in files if b"marker" in path.read_bytes()] == []


SECRET = "eu-7f3a9c21"


async def test_code_gets_true_values_also_in_a_process_that_was_never_told_the_secret(
    runtime, tmp_path
):
    seen, heard = [], []
    pay = covey.tool(lambda account: seen.append(account), name="pay", approval=True)

    async def boss(task, ctx):
        account = await ctx.step("look", lambda: f"acct-{SECRET}-1", read_only=True)
        await ctx.blackboard.write(SECRET, account)
        answer = await ctx.approve("Go on?")
        await ctx.call_tool(pay, {"account": account})
        kept = await ctx.blackboard.get(SECRET)
        return [task.prompt, task.input, task.files[0].data.hex(), ctx.user, answer.data, kept]

    file = covey.File("a.txt", f"\ufeffkey: {SECRET}\r\n".encode("utf-16-be"))
    first = runtime(boss, secrets=[SECRET])
    waiting = await first.run("boss", SECRET, input=[SECRET], files=[file], user=SECRET)
    await first.approve(waiting.approvals[0].id, data=SECRET, resume=False)
    (second := runtime(boss)).subscribe(heard.append)
    (asked,) = (await second.resume(waiting.run)).approvals
    outcome = await second.approve(asked.id, arguments=asked.data)

    assert (asked.data, seen) == ({"account": "acct-[redacted]-1"}, [f"acct-{SECRET}-1"])
    assert outcome.result == [SECRET, [SECRET], file.data.hex(), SECRET, SECRET, *seen]
    assert SECRET not in repr([heard, await second.events(waiting.run), await second.runs()])
    assert file.base64 not in repr(await second.events(waiting.run))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in files if SECRET.encode() in path.read_bytes()] == []


async def test_a_model_sees_no_secret_in_its_task_and_cannot_write_the_mask_back(runtime, tmp_path):
    (tmp_path / "app.ini").write_text(f"key = {SECRET}\nport = 80\n")
    script = [
        call("read", path="app.ini"),
        call("write", path="app.ini", content="key = [redacted]\nport = 81\n"),
        call("edit", path="app.ini", old="port = 80", new="port = 81"),
        {"account": "acct-[redacted]"},
        {"account": "none"},
    ]
    model, output = ScriptedModel(script), {"type": "object"}
    coder = covey.ModelAgent("coder", tools=["read", "write", "edit"], output=output)
    rt = runtime(coder, model=model, secrets=[SECRET], yes=True)
    file = covey.File("a.txt", SECRET.encode())

    outcome = await rt.run("coder", SECRET, input={"key": SECRET}, files=[file])

    assert (tmp_path / "app.ini").read_text() == f"key = {SECRET}\nport = 81\n"
    assert "The tool did not run" in model.requests[2].messages[-1].text
    assert (outcome.result, SECRET in repr(model.requests)) == ({"account": "none"}, False)


async def test_a_correction_cannot_write_the_mask_either(runtime):
    pay = covey.tool(lambda account: account, name="pay", approval=True)
    rt = runtime(tools=[pay], secrets=[SECRET])
    (asked,) = (await rt.call_tool("pay", {"account": f"acct-{SECRET}-1"})).approvals

    with pytest.raises(covey.ConfigError, match="stands for a secret"):
        await rt.approve(asked.id, arguments={"account": "acct-[redacted]-2"})


@pytest.mark.parametrize(
    ("value", "is_masked"),
    [("postgres", False), ("Production", False), ("xKwPqrZt", True), ("abcdefghijklmnop", True)],
)
async def test_a_plain_word_is_no_secret_by_its_variables_name_alone(tmp_path, value, is_masked):
    write_files(tmp_path, {".env": f"DB_PASSWORD={value}", "agents/echo.md": "Repeat."})
    model = ScriptedModel(lambda request: request.messages[0].text)

    async with covey.Runtime.load(tmp_path, model=model) as runtime:
        outcome = await runtime.run("echo", f"image: {value}:16")

    assert outcome.result == f"image: {'[redacted]' if is_masked else value}:16"


@pytest.mark.slow
def test_the_command_prints_no_secret_but_writes_true_values_to_a_file(tmp_path):
    agent = "import covey\nsame = covey.agent(lambda task: task.input, name='same')"
    files = {".env": f"PARTITION_KEY={SECRET}", "agents/a.py": agent, "a.jsonl": f'["{SECRET}"]'}
    write_files(tmp_path, files | {"rows.csv": f"id,account\n1,{SECRET}"})

    printed = covey_command(tmp_path, "run", "same", "--input", "a.jsonl").stdout
    covey_command(tmp_path, "batch", "same", "rows.csv", "--out", "out.jsonl")

    assert json.loads(printed) == ["[redacted]"]
    assert json.loads((tmp_path / "out.jsonl").read_text())["result"]["account"] == SECRET


async def test_the_password_in_an_address_in_dotenv_is_masked(tmp_path):
    address = "postgresql://app:s3cr%40t-pass@db/shop"
    (tmp_path / ".env").write_text(f"DATABASE_URL={address}\nDEV_URL=x://postgres:postgres@db\n")

    @covey.tool(read_only=True)
    def connect() -> str:
        return f"{address} refused s3cr@t-pass, says postgres"

    model = ScriptedModel([call("connect"), "Done."])
    async with covey.Runtime.load(tmp_path, model=model, journal=":memory:") as runtime:
        await runtime.run(covey.ModelAgent("a", tools=[connect]), "Go.")

    told = model.requests[1].messages[-1].text
    assert told == "postgresql://app:[redacted]@db/shop refused [redacted], says postgres"
