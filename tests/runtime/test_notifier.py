"""`notify`, against a real HTTP server."""

import json

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from covey.runtime.notifier import default_secret
from covey.runtime.runtime import config_of
from tests.support.mailroom import FETCH, STEAL

pytestmark = pytest.mark.both_stores

SECRET = "sk-0123456789abcdef"


class Receiver:
    def __init__(self):
        self.requests, self.statuses = [], []

    async def handle(self, request):
        self.requests.append((await request.read(), dict(request.headers)))
        return web.Response(status=self.statuses.pop(0) if self.statuses else 200)

    @property
    def messages(self):
        return [json.loads(body) for body, _ in self.requests]


@pytest.fixture
async def receiver():
    receiver = Receiver()
    server = web.ServerRunner(web.Server(receiver.handle))
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    receiver.host = f"127.0.0.1:{server.addresses[0][1]}"
    yield receiver
    await server.cleanup()


async def clerk(task, ctx):
    await ctx.approve(f"Use {SECRET}?", data="private")
    raise ValueError(f"{SECRET} was refused")


@pytest.fixture
def make(runtime, receiver, clock):
    def make(scheme="http", **settings):
        return runtime(
            clerk,
            notify=[{"on": ["approval", "failed"], "url": "${OPS_HOOK}"}],
            env={"OPS_HOOK": f"{scheme}://{receiver.host}/hook"},
            server={"url": "https://covey.example"},
            secrets=[SECRET],
            clock=clock,
            **settings,
        )

    return make


async def test_each_cause_is_sent_once_signed_and_without_secrets(make, receiver):
    async with make() as rt:
        waiting = await rt.run("clerk")
    async with make() as rt:
        await rt.resume(waiting.run)
        await rt.tick()
        await rt.approve(waiting.approvals[0].id)
        secret = await default_secret(config_of(rt).store)

    asked, failed = (Webhook(secret).verify(*request) for request in receiver.requests)
    assert (asked["type"], failed["type"]) == ("approval", "failed")
    assert asked["approval"]["id"] == waiting.approvals[0].id
    assert asked["url"] == f"https://covey.example/runs/{waiting.run}"
    assert not any(word in str(receiver.requests) for word in (SECRET, "private"))


async def test_it_is_tried_again_with_the_same_id_until_it_is_delivered(
    make, receiver, clock, caplog
):
    receiver.statuses = [500, 302]
    async with make() as rt:
        await rt.run("clerk")
    rt = make()
    for _ in range(4):
        clock.skip("1h")
        await rt.tick()
    assert len(receiver.messages) == 3
    assert len({headers["webhook-id"] for _, headers in receiver.requests}) == 1
    assert "HTTP 500" in caplog.text


async def test_a_question_that_yes_has_answered_is_not_sent(make, receiver):
    async with make(yes=True) as rt:
        await rt.run("clerk")
    assert [each["type"] for each in receiver.messages] == ["failed"]


async def test_the_guards_question_keeps_its_lines(make, receiver, mail):
    async with make(yes=True) as rt:
        approval = mail.assert_held(await rt.run(mail.agent("reader", FETCH, STEAL)))
    (message,) = receiver.messages
    assert message["text"] == f"reader asks: {approval.question}"
    assert (message["text"].count("\n"), "--yes" in message["text"]) == (2, False)


async def test_a_long_question_keeps_its_last_line(make, receiver):
    async def talker(task, ctx):
        await ctx.approve(f"{'word ' * 500}\n" * 50 + "Go on?")

    async with make() as rt:
        await rt.run(talker)
    (message,) = receiver.messages
    assert message["text"].endswith("…\nGo on?")
    assert len(message["text"]) < 1800


@pytest.mark.filterwarnings("ignore:.*imghdr:DeprecationWarning")
async def test_other_urls_go_through_apprise(make, receiver):
    async with make("json") as rt:
        run = (await rt.run("clerk")).run
    (message,) = receiver.messages
    assert message["title"] == "covey: approval"
    assert f"https://covey.example/runs/{run}" in message["message"]
