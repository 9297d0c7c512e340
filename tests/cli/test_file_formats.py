"""--encoding, --decimal and --date-order."""

import json
import subprocess

import pytest

from tests.support import COVEY, covey_command, covey_json, write_files

FILES = {
    "agents/same.py": """
        import covey

        same = covey.agent(lambda task: task.input, name="same")

        @covey.agent
        async def later(task, ctx):
            await ctx.approve("Read it?")
            return task.files[0].text()
    """,
    "workflows/typed.yaml": """
        orchestration:
          typed:
            input_schema:
              properties: {sum: {type: number}, day: {type: string, format: date}}
            agents: [same]
    """,
    "rows.csv": "name;sum;day\r\n Иван;96.000;01/02/2024\r\n".encode("cp1251"),
}
ROW = {"name": " Иван", "sum": 96000, "day": "2024-02-01"}


@pytest.fixture
def project(project):
    return write_files(project, FILES)


@pytest.mark.slow
def test_each_message_names_its_flag_and_a_batch_remembers_them(project):
    batch = ("batch", "typed", "rows.csv", "--id", "b")

    refused = covey_command(project, *batch)
    assert refused.returncode == 2
    assert "rows.csv:2: not valid UTF-8" in refused.stderr
    assert "--encoding cp1252" in refused.stderr

    unclear = covey_command(project, *batch, "--encoding", "windows-1251")
    assert unclear.returncode == 1
    assert "--decimal comma" in unclear.stderr
    assert "--date-order dmy" in unclear.stderr

    assert covey_command(project, "resume", "b", "--decimal", ",").returncode == 1
    done = covey_command(project, *batch, "--date-order", "dmy")
    assert json.loads(done.stdout)["result"] == ROW
    assert covey_command(project, "resume", "b").stdout == done.stdout


@pytest.mark.slow
def test_a_batch_that_remembers_no_encoding_resumes_with_one(project):
    write_files(project, {"rows.csv": "name\nZoë\n"})
    covey_json(project, "batch", "gate", "rows.csv", "--id", "b", code=3)
    write_files(project, {"rows.csv": "name\nZoë\n".encode("cp1252")})

    assert "--encoding" in covey_json(project, "resume", "b", code=2)["error"]["message"]
    done = covey_json(project, "resume", "b", "--encoding", "cp1252", "--yes")
    assert done["result"]["completed"] == 1
    assert len(covey_json(project, "runs", "--label", "batch=b")) == 1


@pytest.mark.slow
def test_an_evaluation_takes_the_flags(project):
    flags = ("--encoding", "cp1251", "--decimal", "comma", "--date-order", "dmy")
    expect = "result.sum == 96000 and result.day == '2024-02-01' and result.name == ' Иван'"
    report = covey_json(project, "eval", "typed", "--cases", "rows.csv", "--expect", expect, *flags)
    assert report["result"]["variants"][0]["passed"] == 1


@pytest.mark.slow
def test_a_run_reads_its_input_its_files_and_stdin_in_one_encoding(project, emulator):
    emulator.respond = lambda seen: "Done."
    write_files(project, {"in.yaml": "who: Юлия".encode("cp1251")})
    words = ["run", "lead", "--input", "in.yaml", "--file", "rows.csv", "--stdin"]
    command = [*COVEY, *words, "--encoding", "cp1251"]
    subprocess.run(command, cwd=project, input="Пётр".encode("cp1251"), check=True)

    sent = json.dumps(emulator.requests[0].body, ensure_ascii=False)
    assert [name for name in ("Юлия", "Иван", "Пётр") if name not in sent] == []
    assert "in.yaml:1: not valid UTF-8" in covey_command(project, *words).stderr


@pytest.mark.slow
@pytest.mark.parametrize("words", [["run", "echo"], ["chat", "echo"]])
def test_piped_text_is_never_guessed(project, words):
    done = subprocess.run([*COVEY, *words], cwd=project, input=b"\ncaf\xe9\n", capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"stdin:2: not valid UTF-8" in done.stderr


@pytest.mark.slow
def test_the_encoding_of_an_attachment_is_kept_for_a_resume(project):
    attached = ("--file", "rows.csv", "--encoding", "cp1251")
    covey_json(project, "run", "later", *attached, "--id", "r", code=3)
    assert "Иван" in covey_json(project, "resume", "r", "--yes")["result"]


@pytest.mark.slow
def test_an_empty_file_of_input_is_refused(project):
    write_files(project, {"in.yaml": "# Nothing was exported.\n"})
    refused = covey_json(project, "run", "same", "--input", "in.yaml", code=2)
    assert refused["error"]["message"] == "in.yaml: it is empty. Write {} for no data."


@pytest.mark.slow
def test_mistaken_flags(project):
    unknown = covey_command(project, "batch", "same", "rows.csv", "--encoding", "base64")
    assert (unknown.returncode, "'base64' is not a text encoding" in unknown.stderr) == (2, True)
    covey_json(project, "run", "gate", "Go.", "--id", "r", code=3)
    no_file = covey_json(project, "resume", "r", "--decimal", ",", code=2)
    assert "reads no file of rows" in no_file["error"]["message"]


def test_a_function_that_cannot_decode_its_file_says_where_and_what_next(project):
    reader = "import covey\n@covey.agent\ndef reader(task): return task.files[0].text()"
    write_files(project, {"agents/reader.py": reader, "a.txt": b"a\n\xc8"})

    message = covey_json(project, "run", "reader", "--file", "a.txt", code=1)["error"]["message"]

    assert "a.txt:2: not valid UTF-8" in message
    assert "--encoding cp1252" in message


def test_an_argument_that_is_not_utf8_is_refused(project):
    done = subprocess.run([*COVEY, "run", "same", b"\xc8\xe2"], cwd=project, capture_output=True)

    assert done.returncode == 2
    assert b"is not UTF-8. Set the terminal" in done.stderr
