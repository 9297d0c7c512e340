"""A typed value arrives equal, whatever its class's configuration, or is refused."""

import dataclasses
import random
import uuid
from datetime import date
from decimal import Decimal
from typing import Annotated, Any

import pydantic
import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    SecretStr,
    computed_field,
    create_model,
)
from pydantic.alias_generators import to_camel

import covey
from covey.adapters import Adapter
from covey.testing import ScriptedModel, call

Doubled = Annotated[int, AfterValidator(lambda n: n * 2)]


class Quote(BaseModel):
    total_cents: int = Field(0, serialization_alias="totalCents")


class Detailed(Quote):
    tax: int = 0


class Tag(BaseModel, frozen=True):
    name: str


@dataclasses.dataclass
class Point:
    x: Decimal
    quote: Quote


@pydantic.dataclasses.dataclass
class Line:
    unit_cents: int = Field(0, serialization_alias="unitCents")


class WithComputed(BaseModel):
    @computed_field
    def answer(self) -> int:
        return 42


QUOTE = Quote(total_cents=700)
# Each is a type, a default, and another value.
CARRIED = [
    (int, 0, 2**70),
    (Decimal, Decimal(0), Decimal("99999999999999.99")),
    (bytes, b"", b"caf\xc3\xa9"),
    (date, date.min, date(2026, 1, 2)),
    (set[str], set(), {"a", "b", "c"}),
    (frozenset[Tag], frozenset(), frozenset({Tag(name="a"), Tag(name="b")})),
    (tuple[int, str], (0, ""), (1, "a")),
    (dict[int, Quote], {}, {1: QUOTE}),
    (list[Quote] | None, None, [QUOTE]),
    (Point | None, None, Point(Decimal("0.10"), QUOTE)),
    (Line | None, None, Line(unit_cents=5)),
    (Annotated[int, PlainSerializer(lambda cents: cents // 100)], 0, 750),
    (Annotated[float, PlainSerializer(lambda n: f"${n}")], 0.0, 7.5),
]
REFUSED = [
    (Doubled, 0, 3),
    (SecretStr | None, None, SecretStr("hunter2")),
    (bytes, b"", b"\xff"),
    (Quote, Quote(), Detailed(total_cents=1, tax=2)),
    (Any, None, Decimal("0.1")),
    (float, 0.0, float("inf")),
]
FIELD_OPTIONS = [
    lambda name: {},
    lambda name: {"alias": f"{name}-a"},
    lambda name: {"serialization_alias": f"{name}-s"},
    lambda name: {"validation_alias": f"{name}-v"},
    lambda name: {"validation_alias": AliasChoices(f"{name}-1", f"{name}-2")},
    lambda name: {"validation_alias": AliasPath("outer", name, 1)},
    lambda name: {"exclude": True},
]
CONFIGS = [
    {"extra": "forbid"},
    {"strict": True},
    {"alias_generator": to_camel},
    {"serialize_by_alias": True},
    {"validate_by_name": True},
    {"validate_by_name": True, "validate_by_alias": False},
    {"ser_json_bytes": "base64"},
]


def random_instance(seed):
    """An instance of a new class, and whether JSON can carry it."""
    chance = random.Random(seed)
    kinds = chance.sample(CARRIED, 3)
    if not (can_be_carried := seed % 4 != 0):
        kinds.append(REFUSED[seed // 4 % len(REFUSED)])
    config = {key: value for each in chance.sample(CONFIGS, 3) for key, value in each.items()}
    base = type("Base", (chance.choice([BaseModel, WithComputed]),), {"model_config": config})
    fields, values = {}, {}
    for number, (kind, default, value) in enumerate(kinds):
        name = f"field_{number}"
        fields[name] = (kind, Field(default, **chance.choice(FIELD_OPTIONS)(name)))
        values[name] = value
    model = create_model("Result", __base__=base, **fields)
    return model.model_validate(values, by_name=True, by_alias=False), can_be_carried


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(start, start + 24) for start in (0, 24)])
async def test_an_instance_arrives_equal_by_every_route_or_is_refused(runtime, seeds):
    first, second = runtime(), runtime()
    for seed in seeds:
        await check_routes(first, second, seed)


async def check_routes(first, second, seed):
    instance, can_be_carried = random_instance(seed)
    arrived = []
    source = covey.agent(lambda task: instance, name=f"source-{seed}", output=type(instance))
    pool = covey.Pool(f"pool-{seed}", agent=source, capacity=1)

    def take(value):
        arrived.append(value)

    take.__annotations__ = {"value": type(instance)}

    async def caller(task, ctx):
        for agent in (source, pool):
            arrived.append((await ctx.call(agent, check=False)).result)
        await ctx.approve("Go on?")
        await ctx.call_tool(covey.tool(take), {"value": instance})
        return (await ctx.call(source)).result

    caller = covey.agent(caller, name=f"caller-{seed}", output=type(instance))
    direct = await first.run(source, id=f"direct-{seed}")
    reread = await second.run(source, id=f"direct-{seed}")
    waiting = await first.run(caller)
    second.add(caller)
    resumed = await second.approve(waiting.approvals[0].id)

    results = [direct.result, reread.result, resumed.result, *arrived]
    if direct.status == "completed":
        assert results == [instance] * 8, seed
    else:
        assert not can_be_carried, (seed, direct.error)
        assert (direct.error.kind, resumed.error.kind) == ("output", "config"), seed
        assert "field_3" in direct.error.message or "utf-8" in direct.error.message
        assert "hunter2" not in direct.error.message + resumed.error.message
        assert results == [None] * 7


class Order(BaseModel):
    quote: Quote


@pytest.mark.parametrize(
    ("output", "returned", "expected"),
    [
        (list[Quote], [QUOTE], [QUOTE]),
        (Order, {"quote": QUOTE}, Order(quote=QUOTE)),
        (pydantic.RootModel[list[Quote]], [QUOTE], pydantic.RootModel[list[Quote]]([QUOTE])),
        (Point, Point(Decimal(1), QUOTE), Point(Decimal(1), QUOTE)),
        (Quote, {"total_cents": "700"}, QUOTE),
    ],
)
async def test_instances_inside_plain_data_arrive_equal(runtime, output, returned, expected):
    agent = covey.agent(lambda task: returned, name="source", output=output)
    assert (await runtime().run(agent)).result == expected


async def test_an_instance_from_a_hook_a_caller_or_a_correction_arrives_equal(runtime):
    @covey.agent
    def source(task) -> Quote:
        return Quote()

    @covey.tool(approval=lambda quote: quote.total_cents == 1)
    def total(quote: Quote) -> int:
        return quote.total_cents

    hook = covey.after(lambda call, result: QUOTE, agent="source")
    rt = runtime(source, tools=[total], middleware=[hook])
    waiting = await rt.call_tool("total", {"quote": Quote(total_cents=1)})

    assert (await rt.run("source")).result == QUOTE
    assert (await rt.approve(waiting.approvals[0].id, arguments={"quote": QUOTE})).result == 700


async def test_an_instance_from_another_framework_arrives_equal_or_is_refused(runtime):
    calls = []

    class Returning(Adapter):
        async def run(self, target, job):
            calls.append(target)
            return target

    rt = runtime(adapters={"returning": Returning()})
    for name, result in {"good": QUOTE, "bad": Detailed(tax=1)}.items():
        rt.add(name, covey.adapt(result, adapter="returning", output=Quote))
    refused = await rt.run("bad")

    assert (await rt.run("good")).result == QUOTE
    assert "Detailed would arrive as Quote" in refused.error.message
    assert (await rt.resume(refused.run)).error == refused.error
    assert len(calls) == 2


async def test_a_delegating_model_reads_the_validated_result(runtime):
    source = covey.agent(lambda task: QUOTE, name="source", output=Quote)
    model = ScriptedModel([call("delegate", agent="source", prompt="Quote"), "Done"])
    await runtime(source).run(covey.ModelAgent("lead", model=model, agents=["source"]))
    assert model.requests[-1].messages[-1].text == '{"totalCents":700}'


async def test_a_validator_that_takes_only_the_raw_form_still_works(runtime):
    tags = Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))]
    post = create_model("Post", tags=tags)
    agent = covey.ModelAgent("a", model=ScriptedModel([{"tags": "a,b"}]), output=post)
    assert (await runtime().run(agent)).result.tags == ["a", "b"]


@pytest.mark.parametrize("kind", [int, Doubled])
async def test_a_generated_default_is_the_same_on_every_reading(runtime, kind):
    ticket = create_model("Ticket", n=kind, id=(uuid.UUID, Field(default_factory=uuid.uuid4)))
    agent = covey.ModelAgent("a", model=ScriptedModel([{"n": 2}]), output=ticket)
    first, again = [(await runtime(agent).run("a", id="r")).result for _ in range(2)]
    assert first == again
    assert first.n == (2 if kind is int else 4)


@pytest.mark.parametrize("through", ["itself", "a workflow", "its key", "a function"])
@pytest.mark.parametrize(("kind", "reply"), [(int, "6"), (Doubled, 3)])
async def test_conditions_judge_the_validated_value(runtime, kind, reply, through):
    report = create_model("Report", severity=kind, open=(bool, True))
    model = ScriptedModel([{"severity": reply}])
    triage = covey.ModelAgent("triage", model=model, output=report)

    async def wrapper(task, ctx):
        await ctx.call("triage", name="triage")

    condition = "severity == 6 and open"
    agent, flag = {
        "itself": (triage, condition),
        "a workflow": (covey.Sequential("flow", agents=[triage]), condition),
        "its key": (covey.Sequential("flow", agents=[triage], reject_if=condition), None),
        "a function": (wrapper, "triage.severity == 6 and triage.open"),
    }[through]
    outcome = await runtime(triage).run(agent, reject_if=flag)

    assert outcome.status == "rejected"
    if through != "a function":
        assert outcome.to_json()["result"] == {"severity": 6, "open": True}


class Invoice(BaseModel):
    model_config = ConfigDict(extra="forbid")
    amount: Decimal
    risk: float = 0
    password: SecretStr | None = None


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        ('{"amount": 1, "amount": 999}', 'the key "amount" appears twice'),
        ('Here: {"amount": 1e999}', "1e999 is out of range"),
        ('{"amount": 1, "risk": "NaN"}', "risk: should be a finite number"),
    ],
)
async def test_a_models_answer_is_exact_or_asked_for_again(runtime, bad, complaint):
    model = ScriptedModel([bad, '{"amount": 99999999999999.99, "password": "hunter2"}'])
    agent = covey.ModelAgent("a", model=model, output=Invoice)
    outcome = await runtime(agent).run("a", id="r")

    assert complaint in model.requests[1].messages[-1].text
    assert outcome.result == Invoice(amount=Decimal("99999999999999.99"), password="hunter2")
    assert outcome.to_json()["result"]["password"] == "*" * 10
    assert (await runtime(agent).run("a", id="r")).result == outcome.result


async def test_a_schemas_number_is_not_rounded(runtime):
    model = ScriptedModel(['{"n": 99999999999999.99}', '{"n": 1.5}'])
    schema = {"type": "object", "properties": {"n": {"type": ["number", "null"]}}}
    outcome = await runtime().run(covey.ModelAgent("a", model=model, output=schema))

    assert "more digits than a float can hold" in model.requests[1].messages[-1].text
    assert outcome.result == {"n": 1.5}


class Payment(BaseModel):
    cents: int = Field(0, serialization_alias="amount")


async def test_a_model_that_a_hook_puts_into_arguments_arrives_equal(runtime):
    @covey.tool
    def pay(payment: Payment) -> int:
        return payment.cents

    @covey.before(tool="pay")
    def cap(call):
        return call.replace(arguments={"payment": Payment(cents=5)})

    made = runtime(tools=[pay], middleware=[cap])
    outcome = await made.call_tool("pay", {"payment": {"cents": 900}})

    assert outcome.result == 5


class Stock(BaseModel):
    by_size: dict[int, int] = Field(alias="bySize")


@pytest.mark.parametrize(
    ("hint", "given", "refused"),
    [
        (dict[int, int], {"1": 1, "01": 2}, True),
        (dict[Decimal, int], {"1.0": 1, "1.00": 2}, True),
        (dict[int, dict[int, int]], {"01": {"1": 1, "01": 2}}, True),
        (list[Stock], [{"bySize": {"1": 1, "01": 2}}], True),
        (dict[int, int], {"1": 1, "02": 2}, False),
        (dict[str, int], {"1": 1, "01": 2}, False),
        (Annotated[dict[int, int], AfterValidator(lambda _: {1: 1})], {"1": 1, "2": 2}, False),
    ],
)
async def test_keys_that_collide_once_converted_are_refused(runtime, hint, given, refused):
    ran = []

    @covey.tool
    def count(value: hint) -> None:
        ran.append(value)

    model = ScriptedModel([call("count", value=given), "Done."])
    await runtime(covey.ModelAgent("a", tools=[count]), model=model).run("a", "Go.")

    assert len(ran) == (0 if refused else 1)
    assert ("two keys" in model.requests[1].messages[-1].text) == refused
