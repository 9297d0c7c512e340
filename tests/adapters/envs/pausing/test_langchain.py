import subprocess
import sys

import pytest
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables import RunnableGenerator, RunnableLambda, RunnablePassthrough
from langchain_core.runnables.history import RunnableWithMessageHistory
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.func import entrypoint
from langgraph.types import interrupt

from covey.adapters.catalogue import adapter_for, is_part
from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    ReportsUsage,
    Streams,
    Structured,
)
from covey.types.events import TextDelta
from tests.adapters.envs.pausing.common import PICTURE, Place, run_snippet
from tests.adapters.support import MODEL, Emulated, asks_before_repeating
from tests.emulator import Fail

pytestmark = pytest.mark.framework


def model():
    return ChatOpenAI(model=MODEL, stream_usage=True, max_retries=0, use_responses_api=False)


def chain(*messages):
    return ChatPromptTemplate(messages) | model() | StrOutputParser()


def sent(emulator):
    return [each.text for each in emulator.requests[-1].messages]


async def said(runtime, prompt):
    return [e.text async for e in runtime.stream("it", prompt) if isinstance(e, TextDelta)]


class TestAModel(Emulated, Basics, Streams, ReportsUsage, Structured, FailsWithoutEffects):
    def make(self, brain):
        return model()

    def make_structured(self, brain):
        return model().with_structured_output(Place.model_json_schema())


class TestAChain(Emulated, Basics, Streams, ReportsUsage, Structured, Effects, FailsWithoutEffects):
    def make(self, brain):
        return chain("Answer this: {question}")

    def make_structured(self, brain):
        return model() | JsonOutputParser()

    def make_with_tool(self, brain, effect):
        return RunnablePassthrough(lambda _: effect()) | model()


async def test_a_template_is_filled_by_name(serve, emulator):
    emulator.script("Done.")
    runtime = serve(chain("{prompt} {topic} {tone}"))

    outcome = await runtime.run("it", "Write.", input={"topic": "owls", "tone": "dry"})

    assert (sent(emulator), outcome.result) == (["Write. owls dry"], "Done.")


async def test_several_missing_variables_are_named(serve):
    outcome = await serve(chain("{topic} {tone}")).run("it", "Write.")

    assert "no value for its inputs tone, topic" in outcome.error.message


@pytest.mark.parametrize(
    "make",
    [
        model,
        lambda: model().with_fallbacks([model()]) | StrOutputParser(),
        lambda: chain(MessagesPlaceholder("messages")),
        lambda: chain(("placeholder", "{messages}")),
    ],
)
async def test_messages_hold_the_conversation_and_images(serve, emulator, make):
    emulator.script("Hello, Ada.", "A dot.")
    runtime = serve(make())

    await runtime.run("it", "I am Ada.", session="s")
    await runtime.run("it", "What is this?", session="s", files=[PICTURE])

    assert sent(emulator) == ["I am Ada.", "Hello, Ada.", "What is this?"]
    assert emulator.requests[-1].messages[-1].files == ["image/png"]


def remembering():
    kept = {}
    return RunnableWithMessageHistory(
        model(), lambda session_id: kept.setdefault(session_id, InMemoryChatMessageHistory())
    )


@pytest.mark.filterwarnings("ignore:.*(RunnableWithMessageHistory|ChatMessageHistory).*deprecated")
@pytest.mark.parametrize(
    "make", [remembering, lambda: chain(MessagesPlaceholder("chat_history"), "{input}")]
)
async def test_each_user_has_a_history_of_their_own(serve, emulator, make):
    emulator.script("Hello, Ada.", "Hello, Bo.", "Ada.")
    runtime = serve(make())

    for user, prompt in [("ada", "I am Ada."), ("bo", "I am Bo."), ("ada", "Who am I?")]:
        await runtime.run("it", prompt, user=user, session="s")

    assert sent(emulator) == ["I am Ada.", "Hello, Ada.", "Who am I?"]


async def test_a_retrieval_chain_gets_the_question_as_text(serve, emulator):
    emulator.script("Done.")
    steps = {"found": RunnableLambda(lambda text: text.upper()), "asked": RunnablePassthrough()}

    await serve(steps | chain("{found} {asked}")).run("it", "owls")

    assert sent(emulator) == ["OWLS owls"]


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def total(values: dict) -> int:
    return values["a"] + values["b"]


@pytest.mark.parametrize("it", [add, RunnableLambda(total)])
async def test_a_tool_or_a_function_gets_the_inputs_keys(serve, it):
    assert (await serve(it).run("it", input={"a": 1, "b": 2})).result == 3


async def test_a_chain_streams_piece_by_piece_and_still_retries(serve, emulator):
    emulator.script(Fail(500), "One piece after another.")
    retrying = chain("{question}").with_retry(wait_exponential_jitter=False)

    assert await said(serve(retrying), "Go.") == ["One pie", "ce afte", "r anoth", "er."]


async def test_a_generator_streams_what_it_yields(serve):
    async def spell(texts):
        async for text in texts:
            for letter in text:
                yield letter.upper()

    runtime = serve(RunnableGenerator(spell))

    assert await said(runtime, "hi") == ["H", "I"]
    assert (await runtime.run("it", "hi")).result == "HI"


async def test_output_that_a_parser_refuses_is_a_failure(serve, emulator):
    emulator.script("No JSON here.")

    assert (await serve(model() | JsonOutputParser()).run("it", "Go.")).status == "failed"


async def test_a_graph_that_pauses_inside_a_chain_is_a_failure(serve):
    graph = entrypoint()(lambda text: interrupt("Go on?"))

    outcome = await serve(RunnablePassthrough() | graph).run("it", "Go.")

    assert "Add the compiled graph itself" in outcome.error.message


def test_the_pieces_of_a_chain_are_not_picked_up_from_files():
    pieces = [model(), model().bind_tools([add]), ChatPromptTemplate(["a"]), StrOutputParser(), add]
    whole = chain("a").with_config(run_name="a")

    assert all(map(is_part, pieces))
    assert (adapter_for(whole), is_part(whole)) == ("langchain", False)


def test_a_chain_answers_to_lc_and_imports_no_other_framework():
    script = """
import sys
import covey

assert not {"langchain_core", "langgraph", "pydantic_ai", "agents"} & sys.modules.keys()
from langchain_core.runnables import RunnableLambda

with covey.Runtime(journal=":memory:") as runtime:
    runtime.add("shout", RunnableLambda(lambda text: text.upper()))
    print(runtime.run_sync("lc:shout", "hi").result)
print(sorted({"langchain", "langgraph", "pydantic_ai", "agents"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert done.stdout.split() == ["HI", "[]"], done.stderr


async def test_the_manual(serve, emulator):
    emulator.script("Bonjour.")
    runtime = serve(run_snippet("LangChain")["translator"])

    outcome = await runtime.run("it", "Hello.", input={"language": "French"})

    assert (emulator.requests[0].system, sent(emulator)) == ("Translate into French.", ["Hello."])
    assert (outcome.result, outcome.usage.cost_usd > 0) == ("Bonjour.", True)


def on_place(place: Place) -> str:
    return place.city


def doubled(number: int) -> int:
    return number * 2


@pytest.mark.parametrize(
    ("make", "task", "named"),
    [
        (lambda: add, {"prompt": "Add.", "input": {"a": 1, "b": 2}}, "the prompt"),
        (lambda: chain("{topic}"), {"input": {"topic": 1, "tone": 2}}, 'the input key "tone"'),
        (lambda: chain("{topic}"), {"prompt": "Go.", "files": [PICTURE]}, "the file dot.png"),
        (lambda: RunnableLambda(lambda text: text), {"files": [PICTURE]}, "the file dot.png"),
        (lambda: RunnableLambda(doubled), {"prompt": "Go.", "input": 2}, "the prompt"),
        (
            lambda: RunnableLambda(on_place),
            {"prompt": "Go.", "input": {"city": "Oslo", "scores": []}},
            "the prompt",
        ),
    ],
)
async def test_what_it_has_no_place_for_fails_the_call(serve, emulator, make, task, named):
    error = (await serve(make()).run("it", **task)).error

    assert (error.kind, emulator.requests) == ("input", [])
    assert f"cannot take {named}." in error.message


@pytest.mark.parametrize(("tool", "asks"), [(add, False), ({"type": "web_search"}, True)])
async def test_a_hosted_tool_may_have_been_called(serve, emulator, tool, asks):
    emulator.respond = lambda seen: Fail(400)

    assert await asks_before_repeating(serve(model().bind_tools([tool]))) is asks
