"""The real model. These need the `memory` extra."""

import os
import subprocess
import sys

import pytest

import covey
from tests.support import covey_command, covey_json

pytestmark = pytest.mark.download

NOTES = {
    "car": "My automobile broke down on the motorway.",
    "food": "Ann never eats meat or fish.",
    "tax": "Quarterly filings are due in April.",
}
PARAPHRASE = "vehicle stopped working while driving"


async def filled(made):
    for key, value in NOTES.items():
        await made.memory().put(key, value)
    return made.memory()


def offline(folder):
    return os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "empty")}


def doctor(folder, code=0, **options):
    findings = covey_json(folder, "doctor", code=code, **options)
    return next((f["state"], f["detail"]) for f in findings if f["subject"] == "memory")


async def test_minilm_finds_a_paraphrase_that_tfidf_misses(runtime, caplog):
    by_words = await filled(runtime(memory={"embedder": "tfidf"}))

    best, *others = await runtime().memory().search(PARAPHRASE)

    assert await by_words.search(PARAPHRASE) == []
    assert (best.key, best.score > 0.4, caplog.messages) == ("car", True, [])
    assert all(other.score < 0.2 for other in others)
    assert "torch" not in sys.modules


async def test_padding_changes_no_score_and_text_past_the_window_is_found(runtime):
    memory = await filled(runtime(memory={"embedder": "minilm"}))
    filler = "The committee discussed the budget for the coming year. " * 100
    await memory.put("minutes", filler + "Penguins huddle for warmth in the Antarctic. " * 10)
    await memory.put("odd", ["\u200b", "[SEP]", "猫" * 200_000])

    (same,) = await memory.search(NOTES["food"], 1)
    (late,) = await memory.search("how polar birds survive the cold", 1)

    assert (same.key, same.score) == ("food", pytest.approx(1, abs=0.001))
    assert (late.key, late.score > 0.3) == ("minutes", True)


async def test_a_model_that_cannot_be_fetched_is_a_warning_or_an_error(runtime, tmp_path):
    await filled(runtime(journal=tmp_path / ".covey/journal.db"))
    twice = (
        "import asyncio, covey\nmemory = covey.Runtime().memory()\n"
        "for _ in 'ab': print(asyncio.run(memory.search('meat'))[0].key)"
    )
    env = offline(tmp_path)

    auto = subprocess.run([sys.executable, "-c", twice], env=env, capture_output=True, text=True)
    assert "the first search downloads" in doctor(tmp_path, env=env)[1]
    (tmp_path / "covey.yaml").write_text("memory: {embedder: minilm}")
    strict = covey_command(tmp_path, "memory", "search", "meat", env=env)

    (warning,) = auto.stderr.splitlines()
    assert auto.stdout == "food\nfood\n"
    assert warning.startswith("memory is searched with BM25: cannot load the model Xenova/")
    assert (strict.returncode, "Set memory.model_folder" in strict.stderr) == (2, True)
    assert covey_command(tmp_path, "memory", "put", "k", "v", env=env).returncode == 0


async def test_a_local_folder_needs_no_hub(runtime, tmp_path):
    from huggingface_hub import hf_hub_download

    await filled(runtime(journal=tmp_path / ".covey/journal.db"))
    (tmp_path / "covey.yaml").write_text("memory: {embedder: minilm, model_folder: model}")
    assert doctor(tmp_path, code=1)[0] == "problem"
    (tmp_path / "model/onnx").mkdir(parents=True)
    for name in ("tokenizer.json", "onnx/model.onnx"):
        (tmp_path / "model" / name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))

    matches = covey_json(tmp_path, "memory", "search", PARAPHRASE, env=offline(tmp_path))

    assert matches[0]["key"] == "car"
    assert doctor(tmp_path) == ("ok", f"MiniLM, from {tmp_path / 'model/onnx/model.onnx'}")
    (weights := tmp_path / "model/onnx/model.onnx").unlink()
    weights.write_text("not a model")
    async with covey.Runtime.load(tmp_path) as broken:
        with pytest.raises(covey.ConfigError, match="cannot load the model model: "):
            await broken.memory().search("meat")


def test_a_process_can_exit_while_a_search_is_embedding():
    program = """
import asyncio, sys, covey

def is_embedding():
    return any(each.f_code.co_name == "run" and "onnxruntime" in each.f_code.co_filename
               for each in sys._current_frames().values())

async def main():
    async with covey.Runtime(journal=":memory:", memory={"embedder": "minilm"}) as runtime:
        for n in range(200):
            await runtime.memory().put(str(n), "word " * 50)
        search = asyncio.create_task(runtime.memory().search("word"))
        while not (is_embedding() or search.done()):
            await asyncio.sleep(0.001)
        assert search.cancel()

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
