import pytest

PAGES = {
    "title and headings": (
        "<title>A &amp;\n B</title><h1>Top</h1><p>One\n  <b>bold</b>word<br>two<h3>Sub</h3>x",
        "# A & B\n\n# Top\n\nOne boldword\ntwo\n\n### Sub\n\nx",
    ),
    "a title that the heading repeats": ("<title>A</title><h1>A</h1>b", "# A\n\nb"),
    "lists": (
        "<ol start=9><li><p>a<ul><li>b<li>c</ul><li>d<br>e</ol><dl><dt>f<dd>g</dl>",
        "9. a\n   - b\n   - c\n10. d\n    e\n\nf\ng",
    ),
    "a quotation": ("a<blockquote><p>b<br>c</blockquote>d", "a\n\n> b\n> c\n\nd"),
    "code": (
        "<ul><li>Run <code>x</code>:<pre>\r\n<code class='language-py'>if a &lt; b:\r\n\r\n\r\n"
        "\t<span>c</span>  ```<br>d </code></pre></ul>",
        "- Run `x`:\n\n````py\nif a < b:\n\n\n\tc  ```\nd \n````",
    ),
    "a table": (
        "<table><caption>Sales<thead><tr><th><th>Q1<th>Q2<tbody>"
        "<tr><td rowspan=2>a|b<td><p>1<p>2<td>3<tr><td>4<td>5<tr><td colspan=2>All<td>6</table>z",
        "Sales\n\n| | Q1 | Q2 |\n| --- | --- | --- |\n| a\\|b | 1 2 | 3 |\n| | 4 | 5 |\n"
        "| All | | 6 |\n\nz",
    ),
    "a table that lays out the page": (
        "<table><tr><td>Menu<td><h2>News</h2><pre> a\n  b</pre><table><tr><td>1<td>2",
        "Menu\n\n## News\n\n```\n a\n  b\n```\n\n| 1 | 2 |\n| --- | --- |",
    ),
    "links": (
        "<base href='https://example.com/a/'>See<a href='../b?x=1&copy=2&amp;y'> this </a>or "
        "<a href=#top>top</a> <a href='javascript:go()'>go</a><a href=c></a> "
        "<a href=d><img alt=Logo src=l.png></a><a href=e><h2>Card</h2>More</a>",
        "See [this](https://example.com/b?x=1&copy=2&y) or top go "
        "[(image: Logo)](https://example.com/a/d)\n\n## [Card](https://example.com/a/e)\n\nMore",
    ),
    "what is not seen": (
        "<style>p{}</style><script>if(a<b)'</p>'</SCRIPT><!-- <p>no -->a"
        "<svg><title>no</title></svg>"
        "<div hidden><div>no</div>no</div><p style='color:red; DISPLAY: none'>no<p>b"
        "<i aria-hidden=true>no</i><template><p>no</template><img hidden alt=no>c"
        "<ul><li hidden>no<li>d</ul>",
        "a\n\nbc\n\n- d",
    ),
    "blocks inside hidden elements": (
        "a<b hidden><p>no</p></b><ul hidden><pre>no</pre></ul><div hidden></body>no</div>b",
        "ab",
    ),
    "loose markup": (
        "<![if x]>1 < 2 <b title='a>b'>&#x41;&nbsp;10<sup>3</sup></i></b><?php ?> AT&T <a href='",
        "1 < 2 A 10^3 AT&T",
    ),
    "no text": ("<script>app()</script>", "[The page has no text. It may need JavaScript.]"),
}


@pytest.mark.parametrize("case", PAGES)
async def test_a_page_reads_as_markdown(fetch, site, case):
    page, text = PAGES[case]

    assert (await fetch(site.put(page))).result == text


@pytest.mark.parametrize(
    "piece",
    [
        *("<a ", "<a b='", "<!--", "<![", "</", "<", "&#9", "9", " ", "<script>", "</script "),
        *("<div>x", "<b></i>", "<ul><li>x", "<blockquote>x", "<table><tr><td>x", "<a href=x>y"),
    ],
)
async def test_hostile_markup_is_got_through(fetch, site, piece):
    """In quadratic time, or by recursion, none of these would end."""
    outcome = await fetch(site.put("Hi &#" + piece * (300_000 // len(piece))))

    assert outcome.result.startswith("Hi")
    assert len(outcome.result) < 3_000_000


async def test_links_cannot_swell_the_text_without_end(fetch, site, monkeypatch):
    monkeypatch.setattr("covey.tools.web.readable.MAX_TEXT_LENGTH", 10_000)

    outcome = await fetch(site.put(f"<base href=/{'a' * 1000}/>" + "<a href=b>c</a>" * 1000))

    assert len(outcome.result) < 12_000
    assert outcome.result.endswith("its text is too long.]")
