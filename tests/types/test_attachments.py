import base64

import pytest

import covey
from covey.testing import ScriptedModel
from tests.support import write_files


@pytest.mark.parametrize("codec", ["cp1252", "cp1251", "utf-16-le"])
async def test_a_model_reads_an_attachment_only_in_a_declared_encoding(runtime, codec):
    model = ScriptedModel(["Done."])
    made = runtime(covey.ModelAgent("reader", tools=[]), model=model)
    data = "a § b".encode(codec)

    refused = await made.run("reader", files=[covey.File("a.txt", data)])
    resumed = await made.resume(refused.run)
    await made.run("reader", files=[covey.File("a.txt", data, encoding=codec)])

    for outcome in (refused, resumed):
        assert outcome.error.kind == "input"
        assert "a.txt:1: " in outcome.error.message
        assert "--encoding cp1252" in outcome.error.message
    (request,) = model.requests
    assert "a § b" in request.messages[0].text


@pytest.mark.parametrize("codec", ["utf-8", "utf-16", "cp1252", "utf-16-be"])
def test_an_attachment_stored_without_an_encoding_reads_and_is_stored_as_before(codec):
    content = base64.b64encode("Zoë pays €5".encode(codec)).decode()
    stored = {"name": "a.txt", "media_type": "text/plain", "base64": content}

    file = covey.File.from_json(stored)

    assert (file.text(), file.to_json()) == ("Zoë pays €5", stored)


async def test_a_secret_is_masked_in_any_declared_encoding(tmp_path, monkeypatch):
    model, secret = ScriptedModel(["Done."]), "пароль-2718281828"
    write_files(tmp_path, {".env": f"DB_PASSWORD={secret}", "agents/reader.md": "Read."})
    file = covey.File("a.txt", f"Иван {secret}".encode("cp1251"), encoding="cp1251")

    async with covey.Runtime.load(tmp_path, model=model, journal=":memory:") as made:
        await made.run("reader", files=[file])

    assert "Иван [redacted]" in model.requests[0].messages[0].text


def test_an_unknown_encoding_is_refused_at_once():
    with pytest.raises(covey.ConfigError, match="'cp9999' is not a text encoding"):
        covey.File("a.txt", b"a", encoding="cp9999")
