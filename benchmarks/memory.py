"""The speed of memory's search over 100,000 entries, and the recall of both embedders.

uv run --extra memory python benchmarks/memory.py

The 100,000 vectors are synthetic: random, and of MiniLM's width. The recall set,
`memory_recall.jsonl`, is model-labelled: a model wrote each note and the two queries for it.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import covey

ENTRIES, WIDTH, LIMIT, QUERIES = 100_000, 384, 5, 200
VOCABULARY, WORDS_EACH = 30_000, 20
MAX_RATIO = 3
CASES = [*map(json.loads, Path(__file__).with_name("memory_recall.jsonl").read_text().splitlines())]


class Lookup:
    """An embedder that takes no time: each text starts with the number of its row."""

    name = "synthetic"

    def __init__(self, rows):
        self.rows = rows

    def embed(self, texts):
        return [self.rows[int(text.split()[0])] for text in texts]


async def timed(work):
    started = time.perf_counter()
    result = await work
    return 1000 * (time.perf_counter() - started), result


async def bare(matrix, query):
    scores = matrix @ query
    top = np.argpartition(scores, -LIMIT)[-LIMIT:]
    return top[np.argsort(-scores[top])]


def report(what, *times):
    spread = f"{np.median(times):9.1f} ms" + f"  (best {min(times):.1f})" * (len(times) > 1)
    print(f"{what:<58}{spread}")


async def speed(journal):
    random, count = np.random.default_rng(0), ENTRIES + QUERIES
    rows = random.standard_normal((count, WIDTH), np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    zipf = 1 / np.arange(1, VOCABULARY + 1)
    words = random.choice(VOCABULARY, (count, WORDS_EACH), p=zipf / zipf.sum())
    texts = [" ".join([str(n), *(f"w{word}" for word in each)]) for n, each in enumerate(words)]
    queries = {n: " ".join(texts[n].split()[:6]) for n in range(ENTRIES, count)}

    async with covey.Runtime(journal=journal, embedder=Lookup(rows)) as runtime:
        memory = runtime.memory()
        for start in range(0, ENTRIES, 1000):
            await asyncio.gather(
                *(memory.put(str(n), texts[n]) for n in range(start, start + 1000))
            )
        report("first search ever, storing the vectors", (await timed(memory.search("0")))[0])

    async with covey.Runtime(journal=journal, embedder=Lookup(rows)) as runtime:
        memory, ours, theirs, agreed = runtime.memory(), [], [], 0
        report("first search of a runtime, loading them", (await timed(memory.search("0")))[0])
        for n, query in queries.items():  # In turns, so that both see the same load.
            taken, top = await timed(bare(rows[:ENTRIES], rows[n]))
            theirs.append(taken)
            taken, matches = await timed(memory.search(query, LIMIT))
            ours.append(taken)
            agreed += len({int(match.key) for match in matches} & {*top})
        report("numpy product and top 5", *theirs)
        report("search", *ours)
    ratio = np.median(ours) / np.median(theirs)
    print(f"ratio {ratio:.2f}, of the best {min(ours) / min(theirs):.2f};", end=" ")
    print(f"{agreed} of {LIMIT * QUERIES} matches are numpy's")

    async with covey.Runtime(journal=journal, memory={"embedder": "tfidf"}) as runtime:
        memory = runtime.memory()
        report("BM25, first search of a runtime", (await timed(memory.search("0")))[0])
        report("BM25, search", *[(await timed(memory.search(q)))[0] for q in queries.values()])
    return ratio


async def recall(embedder):
    async with covey.Runtime(journal=":memory:", memory={"embedder": embedder}) as runtime:
        memory, times = runtime.memory(), []
        for n, case in enumerate(CASES):
            await memory.put(str(n), case["note"])
        for kind in ("keywords", "paraphrase"):
            first = among = 0
            for n, case in enumerate(CASES):
                taken, matches = await timed(memory.search(case[kind], LIMIT))
                keys = [match.key for match in matches]
                first, among = first + (keys[:1] == [str(n)]), among + (str(n) in keys)
                times.append(taken)
            print(f"{embedder}, {kind}: recall@1 {first}/{len(CASES)}, @5 {among}/{len(CASES)}")
        if embedder == "minilm":
            report("MiniLM, a query's embedding (a whole search of 40 notes)", *times[1:])
            for n in range(1000):
                await memory.put(f"more {n}", CASES[n % len(CASES)]["note"])
            report("MiniLM, embedding 1,000 new notes", (await timed(memory.search("note")))[0])


async def main():
    with tempfile.TemporaryDirectory() as folder:
        ratio = await speed(Path(folder) / "journal.db")
    for embedder in ("tfidf", "minilm"):
        await recall(embedder)
    if ratio > MAX_RATIO:
        sys.exit(f"search took {ratio:.1f} times as long as numpy, and may take {MAX_RATIO}")


if __name__ == "__main__":
    asyncio.run(main())
