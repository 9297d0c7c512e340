"""Measures the quality of knowledge search, and how its cost grows.

    python benchmarks/knowledge.py quality FOLDER   # documents.jsonl and queries.jsonl
    python benchmarks/knowledge.py growth

`documents.jsonl` has an `id` and a `text` on each line, and `queries.jsonl` a `query` and the ids
that are `relevant`. docs/knowledge.md has the results.
"""

import argparse
import asyncio
import itertools
import json
import math
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import covey

KNOWLEDGE = {"docs": {"paths": ["docs/**"]}}
PASSAGES_PER_FILE, WORDS_PER_PASSAGE, VOCABULARY = 20, 150, 50_000


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def ndcg_at_10(found, relevant):
    gain = sum(1 / math.log2(rank + 2) for rank, id in enumerate(found[:10]) if id in relevant)
    return gain / sum(1 / math.log2(rank + 2) for rank in range(min(10, len(relevant))))


async def quality(data, folder, embedder):
    (folder / "docs").mkdir(exist_ok=True)
    for each in lines_of(data / "documents.jsonl"):
        (folder / f"docs/{each['id']}.txt").write_text(each["text"])
    scores, memory = [], {"embedder": embedder}
    async with covey.Runtime(folder=folder, knowledge=KNOWLEDGE, memory=memory) as runtime:
        for each in lines_of(data / "queries.jsonl"):
            passages = await runtime.knowledge("docs").search(each["query"], limit=30)
            found = [*dict.fromkeys(Path(passage.source).stem for passage in passages)]
            scores.append(ndcg_at_10(found, {*map(str, each["relevant"])}))
    print(f"{embedder}: nDCG@10 {statistics.mean(scores):.3f} on {len(scores)} queries")


class RandomVectors:
    """Costs almost nothing, so the figures are covey's own. Two windows, as wide as MiniLM's."""

    name = "random"

    def embed(self, texts):
        from numpy.random import default_rng

        return [default_rng(zlib.crc32(each.encode())).normal(size=(2, 384)) for each in texts]


def word_source():
    """Made-up words, whose frequencies follow Zipf's law from the 50th word on."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abdefgiklmnoprstu", k=6)) for _ in range(VOCABULARY)]
    weights = [*itertools.accumulate(1 / rank for rank in range(50, VOCABULARY + 50))]
    return lambda count: " ".join(rng.choices(words, cum_weights=weights, k=count))


def write_documents(folder, passages):
    words = word_source()
    (folder / "docs").mkdir()
    for number in range(passages // PASSAGES_PER_FILE):
        sections = (
            f"# {words(3)}\n\n{words(WORDS_PER_PASSAGE)}\n" for _ in range(PASSAGES_PER_FILE)
        )
        (folder / f"docs/{number}.md").write_text("\n".join(sections))


async def measure(folder, is_hybrid):
    options = {"embedder": RandomVectors()} if is_hybrid else {"memory": {"embedder": "tfidf"}}
    async with covey.Runtime(folder=folder, knowledge=KNOWLEDGE, **options) as runtime:
        docs, words, began = runtime.knowledge("docs"), word_source(), time.perf_counter()
        report = await docs.sync()
        synced, searches = time.perf_counter() - began, []
        for _ in range(30):
            query, began = words(8), time.perf_counter()
            assert await docs.search(query)
            searches.append(time.perf_counter() - began)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(
        f"{report.passages:,} passages, {'hybrid' if is_hybrid else 'words'}, "
        f"{'first' if report.indexed else 'later'} process: sync {synced:.1f} s, "
        f"search {statistics.median(searches) * 1000:.0f} ms, {megabytes} MB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "growth", "words", "hybrid"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--embedders", nargs="+", default=["tfidf", "minilm"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000])
    options = parser.parse_args()
    if options.what in ("words", "hybrid"):  # One process of `growth`.
        asyncio.run(measure(options.folder, options.what == "hybrid"))
    for embedder in options.embedders if options.what == "quality" else ():
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(quality(options.folder, Path(scratch), embedder))
    for size in options.sizes if options.what == "growth" else ():
        with tempfile.TemporaryDirectory() as scratch:
            write_documents(Path(scratch), size)
            for what in ("words", "words", "hybrid"):
                subprocess.run([sys.executable, __file__, what, scratch], check=True)


if __name__ == "__main__":
    main()
