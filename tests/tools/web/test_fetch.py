import codecs
import gzip
import itertools
import socket
import ssl
import zlib
from datetime import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import covey
from covey.testing import ScriptedModel, call
from tests.tools.web.sites import serving


async def test_an_agent_reads_a_page_and_goes_on_after_a_missing_one(runtime, site):
    url = site.put("<title>Tides</title><p>High at noon.")
    calls = [call("web_fetch", url=f"{site.url}/gone"), call("web_fetch", url=url)]
    model = ScriptedModel([calls, "Noon."])
    agent = covey.ModelAgent("reader", tools=["web_fetch"])

    outcome = await runtime(agent, model=model, policy={"allow": [site.rule]}).run("reader", "Go")

    missing, page = model.requests[-1].messages[-2:]
    assert (outcome.result, page.text) == ("Noon.", "# Tides\n\nHigh at noon.")
    assert missing.is_error
    assert f"{site.url}/gone answered HTTP 404 Not Found" in missing.text


@pytest.mark.parametrize(
    "kind",
    ["application/json", "application/ld+json", "Text/Plain", "text/csv", "application/xml", None],
)
async def test_other_text_comes_as_it_is(fetch, site, kind):
    text = '{"a":  "<b>é</b>"}\n'

    assert (await fetch(site.put(text, kind))).result == text


async def test_html_is_known_without_a_type(fetch, site):
    assert (await fetch(site.put("<!DOCTYPE html><h1>Hi</h1>", None))).result == "# Hi"


@pytest.mark.parametrize(
    ("kind", "said"),
    [("application/pdf", "is application/pdf"), ("image/png", "is image/png"), (None, "is binary")],
)
async def test_what_is_not_text_is_refused(fetch, site, kind, said):
    assert said in (await fetch(site.put(b"%PDF\0\0\1", kind))).error.message


@pytest.mark.parametrize(
    ("body", "charset", "text"),
    [
        (codecs.BOM_UTF8 + "é".encode(), "iso-8859-1", "é"),
        ("<p>é".encode("utf-16"), "utf-8", "é"),
        ("<meta charset=utf-8>Привет".encode("koi8-r"), "KOI8-R", "Привет"),
        ('<meta charset="shift_jis">日本①'.encode("cp932"), None, "日本①"),
        (
            '<META http-equiv=Content-Type content="text/html; charset=windows-1251">Я'.encode(
                "cp1251"
            ),
            "nonsense",
            "Я",
        ),
        ("日本①".encode("cp932"), "windows-31j", "日本①"),
        ("שלום".encode("iso8859-8"), "iso-8859-8-i", "שלום"),
        (b"<del>$10</del> $5", None, "~~$10~~ $5"),
        ("<meta charset=utf-16>é".encode(), None, "é"),
        ("“€5”".encode("cp1252"), '"ISO-8859-1"', "“€5”"),
        ("café".encode(), None, "café"),
        (rb"\u0041", "unicode_escape", r"\u0041"),
        (b"abcd", "hex", "abcd"),
    ],
)
async def test_the_charset_comes_from_the_mark_the_header_or_the_page(
    fetch, site, body, charset, text
):
    url = site.put(body, f"text/html; charset={charset}" if charset else "text/html")

    assert (await fetch(url)).result == text


@pytest.mark.parametrize("kind", ["text/html", "text/plain", "text/html; charset=utf-8"])
async def test_the_charset_of_a_page_is_never_guessed(fetch, site, kind):
    said = (await fetch(site.put("Hi,\n Иван".encode("cp1251"), kind))).error.message

    assert said.startswith("line 2 of http")
    assert "is not valid UTF-8" in said


async def test_a_compressed_page_with_long_headers_is_read(fetch, site):
    policy = "a" * 20_000
    url = site.put(gzip.compress(b"<p>Hi"), Content_Encoding="gzip", Content_Security_Policy=policy)

    assert (await fetch(url)).result == "Hi"


@pytest.mark.parametrize("compressed", [False, True])
async def test_an_endless_page_is_given_up(fetch, site, compressed):
    pieces, packer = itertools.repeat(b"a" * 2**20), zlib.compressobj(wbits=31)
    packed = (packer.compress(each) + packer.flush(zlib.Z_SYNC_FLUSH) for each in pieces)
    url = site.put(packed, Content_Encoding="gzip") if compressed else site.put(pieces)

    assert "more than the limit of 20 MB" in (await fetch(url)).error.message


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ({"status": 403}, "HTTP 403 Forbidden. It may need a login, or a web.user_agent"),
        ({"status": 429, "Retry_After": "30"}, "Try again in 30 s."),
        ({"status": 503}, "HTTP 503 Service Unavailable. Try again later."),
        ({"status": 302}, "HTTP 302"),
        ({"status": 302, "Location": "file:///notes.txt"}, "which is not a web address"),
        ({"status": 302, "Location": "http://[oops"}, "which is not a web address"),
        ({"status": None, "body": "not HTTP"}, "broken or cut short"),
        ({"body": "half", "Content_Length": "8"}, "broken or cut short"),
        ({"body": "not gzip", "Content_Encoding": "gzip"}, "broken or cut short"),
    ],
)
async def test_a_failure_says_what_happened(fetch, site, answer, said):
    error = (await fetch(site.put(**answer))).error

    assert (error.kind, said in error.message) == ("tool", True), error


async def test_a_port_that_does_not_listen(fetch):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{held.getsockname()[1]}"
        outcome = await fetch(f"http://{host}/", allow=[f"web_fetch({host})"])

    assert "cannot be reached" in outcome.error.message


async def test_a_certificate_is_checked(fetch, tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    dates = datetime(2020, 1, 1), datetime(2099, 1, 1)
    signed = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "site.pem").write_bytes(secret + signed.public_bytes(pem))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "site.pem")

    with serving(tls) as site:
        outcome = await fetch(site.put("Hi").replace("http:", "https:"), allow=[site.rule])

    assert "certificate that is not trusted" in outcome.error.message


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_links_are_relative_to_where_a_redirect_ends(fetch, site, status):
    url = site.put("<a href=b>Next</a>", path="/new/a")

    outcome = await fetch(site.redirect("/old", "new/a", status))

    assert outcome.result == f"[Redirected to {url}]\n\n[Next]({site.url}/new/b)"


async def test_ten_redirects_are_followed_and_no_more(fetch, site):
    site.put("Here", "text/plain", path="/0")
    urls = [site.redirect(f"/{number + 1}", f"/{number}") for number in range(11)]

    assert (await fetch(urls[9])).result == "Here"
    assert "more than 10 times" in (await fetch(urls[10])).error.message


async def test_a_redirect_carries_no_login_or_cookie(fetch, site, other):
    site.redirect("/a", "/b", Set_Cookie="id=1")
    site.redirect("/b", other.put("Hi"))

    await fetch(f"http://me:pass@127.0.0.1:{site.port}/a", allow=[other.rule])

    seen = [each.headers for each in site.requests + other.requests]
    assert [("Authorization" in each, "Cookie" in each) for each in seen] == [
        (True, False),
        (False, False),
        (False, False),
    ]


async def test_a_redirect_does_not_get_past_a_question(fetch, site, other):
    outcome = await fetch(site.redirect("/", other.put("Hi")), ask=[other.rule], yes=True)

    assert "Fetch that address itself" in outcome.error.message
    assert other.connections == 0


async def test_no_proxy_is_taken_from_the_environment(fetch, site, other, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, other.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)

    assert ((await fetch(site.put("Hi"))).result, other.connections) == ("Hi", 0)


async def test_the_user_agent_can_be_set(fetch, site):
    await fetch(site.put())
    await fetch(site.put(), web={"user_agent": "Acme ops@example.com"})

    agents = [each.headers["User-Agent"] for each in site.requests]
    assert agents == ["covey", "Acme ops@example.com"]


async def test_the_user_agent_can_hold_variables(fetch, site):
    web = {"user_agent": "${FIRM:-Acme} ${CONTACT}"}

    await fetch(site.put(), web=web, env={"CONTACT": "ops@example.com"})
    unset = await fetch(site.put(), web=web, env={})
    broken = await fetch(site.put(), web=web, env={"CONTACT": "a\r\nCookie: b"})

    assert [each.headers["User-Agent"] for each in site.requests] == ["Acme ops@example.com"]
    assert "web.user_agent needs CONTACT, which is not set" in unset.error.message
    assert "should be one line" in broken.error.message
