import io
import zipfile

import docx
import pytest
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from covey.documents import Chunk, Unreadable, passages


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def with_xml(xml):
    document = docx.Document()
    document.element.body.extend(parse_xml(f"<w:body {nsdecls('w')}>{xml}</w:body>"))
    return document


def run(text):
    return f"<w:r><w:t>{text}</w:t></w:r>"


def test_headings_lists_and_tables_keep_their_order():
    document = docx.Document()
    document.styles.add_style("Ours", 1).base_style = document.styles["Heading 2"]
    document.add_heading("Book", 0)
    document.add_heading("Leave", 1)
    document.add_paragraph("Before")
    document.add_paragraph("Ask", "List Bullet")
    document.add_paragraph("Go", "List Number")
    table = document.add_table(2, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Who"
    table.cell(0, 2).text = "Days"
    for cell, text in zip(table.rows[1].cells, ["Ann", "A\nB", "25"], strict=True):
        cell.text = text
    document.add_paragraph("After")
    document.add_paragraph("Sick", "Ours")
    document.add_paragraph("Call us")

    assert passages("a.docx", saved(document)) == [
        Chunk(
            "Before\n\n- Ask\n- Go\n\n| Who |  | Days |\n| Ann | A B | 25 |\n\nAfter",
            "Book > Leave",
        ),
        Chunk("Call us", "Book > Leave > Sick"),
    ]


def test_the_text_is_what_word_shows_once_changes_are_accepted():
    document = with_xml(
        f"<w:p>{run('A')}<w:ins>{run('B')}</w:ins><w:del>{run('no')}</w:del>"
        f"<w:moveFrom>{run('no')}</w:moveFrom><w:hyperlink>{run('C')}</w:hyperlink>"
        "<w:r><w:rPr><w:vanish/></w:rPr><w:t>no</w:t></w:r><w:r><w:instrText>no</w:instrText></w:r>"
        f"</w:p><w:sdt><w:sdtContent><w:p>{run('D')}</w:p></w:sdtContent></w:sdt>"
    )

    assert passages("a.docx", saved(document)) == [Chunk("ABC\n\nD")]


def test_footnotes_follow_the_text():
    document = with_xml(f'<w:p>{run("Paid")}<w:r><w:footnoteReference w:id="2"/></w:r></w:p>')
    note = f'<w:footnote w:id="2"><w:p>{run("Mostly")}</w:p></w:footnote>'
    xml = f"<w:footnotes {nsdecls('w')}>{note}</w:footnotes>".encode()
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, xml)
    document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)

    assert passages("a.docx", saved(document)) == [
        Chunk("Paid[^2]"),
        Chunk("[^2]: Mostly", "Footnotes"),
    ]


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "locked, or in Word's old format"),
        (lambda: saved(docx.Document())[:5000], "damaged"),
        (lambda: zipped("<a/>"), "not a Word document"),
        pytest.param(lambda: zipped(b" " * 50_000_001), "over 50 MB", marks=pytest.mark.slow),
    ],
)
def test_an_unreadable_word_file_gets_its_cause(make, message):
    with pytest.raises(Unreadable, match=message):
        passages("a.docx", make())


def test_a_heading_with_nothing_below_it_is_a_passage():
    document = docx.Document()
    document.add_heading("Gym", 1)
    document.add_heading("The code is 4417", 2)

    assert passages("a.docx", saved(document)) == [
        Chunk("The code is 4417", "Gym > The code is 4417")
    ]
