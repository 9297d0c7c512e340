"""Knowledge, citations and memory. Search is BM25, so that no model's time counts."""

import random
from pathlib import Path

import covey
from benchmarks.growth.agents import says
from benchmarks.growth.measuring import Figures, expect, job
from covey.testing import call

BM25 = {"embedder": "tfidf"}
PASSAGES_A_FILE, SEARCHES = 10, 20


def text(number: int, length: int) -> str:
    """Has a word that no other text has, and others that many share."""
    words = random.Random(number).choices(range(5_000), k=length)
    return f"topic{number} " + " ".join(f"w{word}" for word in words)


def library_in(folder: Path, passages: int, *agents: covey.Agent) -> covey.Runtime:
    (folder / "docs").mkdir(exist_ok=True)
    for first in range(0, passages, PASSAGES_A_FILE):
        numbers = range(first, min(first + PASSAGES_A_FILE, passages))
        sections = (f"# Part {n}\n\n{text(n, 150)}\n" for n in numbers)
        (folder / f"docs/{first}.md").write_text("\n".join(sections))
    knowledge, limits = {"docs": {"paths": ["docs/**"]}}, {"iterations": passages + 9}
    return covey.Runtime(agents, folder=folder, knowledge=knowledge, memory=BM25, limits=limits)


@job(500, "passages")
async def knowledge(folder: Path, count: int) -> Figures:
    figures = Figures()
    async with library_in(folder, count) as runtime:
        with figures.cpu("the first sync"):
            assert (await runtime.knowledge("docs").sync()).passages == count
    async with library_in(folder, count) as runtime:
        with figures.cpu("a later runtime's first search"):
            assert await runtime.knowledge("docs").search("topic1")
        with figures.cpu(f"{SEARCHES} more searches"):
            for number in range(SEARCHES):
                found = await runtime.knowledge("docs").search(text(number, 8))
                assert found[0].text.count(f"topic{number} ")
    figures.journal(folder)
    return figures


@job(20, "searches, each quoted in the answer")
async def citations(folder: Path, count: int) -> Figures:
    figures, passages = Figures(), 200
    async with library_in(folder, passages) as runtime:
        found = [await runtime.knowledge("docs").search(f"topic{n}") for n in range(count)]
    answer = "\n\n".join(f'It says "{text(n, 8)}" [{found[n][0].id}].' for n in range(count))
    model = says(*(call("search_knowledge", query=f"topic{n}") for n in range(count)), answer)
    agent = covey.ModelAgent("helper", knowledge=["docs"], model=model)
    async with library_in(folder, passages, agent) as runtime:
        await runtime.knowledge("docs").sync()
        with figures.cpu("the run"):
            outcome = await runtime.run("helper", "Go.")
    assert len(expect("completed", outcome).citations) == count
    return figures


@covey.agent
async def learner(task: covey.Task, ctx: covey.Context) -> None:
    for number in range(task.input):
        await ctx.memory.put(f"note-{number}", text(number, 20))


@job(200, "memories")
async def memory(folder: Path, count: int) -> Figures:
    figures = Figures()
    async with covey.Runtime([learner], folder=folder, memory=BM25) as runtime:
        notes = runtime.memory("ann")
        assert not await notes.keys()
        with figures.cpu("a run that puts them"):
            expect("completed", await runtime.run("learner", input=count, user="ann"))
        with figures.cpu("the first search"):
            assert (await notes.search(f"topic{count - 1}"))[0].key == f"note-{count - 1}"
        with figures.cpu(f"{SEARCHES} more puts, each with a search"):
            for number in range(count, count + SEARCHES):
                await notes.put(f"note-{number}", text(number, 20))
                assert (await notes.search(text(number, 5)))[0].key == f"note-{number}"
    figures.journal(folder)
    return figures
