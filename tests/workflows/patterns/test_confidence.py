import pytest

import covey


def found(**scores):
    return [{"id": id, "confidence": confidence} for id, confidence in scores.items()]


@pytest.mark.parametrize(
    ("aggregation", "accepted", "rejected"),
    [
        ("highest", {"all": 0.9, "two": 0.8, "one": 0.95}, {}),
        ("average", {"two": 0.75, "one": 0.95}, {"all": 0.6}),
        ("majority", {"two": 0.7}, {"all": 0.6, "one": 0}),
        ("unanimous", {}, {"all": 0.3, "two": 0, "one": 0}),
    ],
)
async def test_the_findings_of_several_agents_are_aggregated(desk, aggregation, accepted, rejected):
    desk.flow(
        f"pattern: confidence_filter, agents: [a, b, c], aggregation: {aggregation},"
        " handoff_validation: true",
        a=found(all=0.9, two=0.8, one=0.95),
        b={"findings": found(all=0.6, two=0.7)},
        c={"id": "all", "confidence": 0.3},
    )

    result = (await desk.run()).result

    assert {each["id"]: each["confidence"] for each in result["accepted"]} == accepted
    assert {each["id"]: each["confidence"] for each in result["rejected"]} == rejected


async def test_a_second_agent_rescores_only_the_rejected(runtime):
    def second(task):
        return {"low": {"confidence": 0.8}, "lower": 0.2}[task.input["id"]]

    flow = covey.ConfidenceFilter("flow", findings="input", threshold=0.75, rescorer=second)
    findings = [each | {"source": "a"} for each in found(high=0.75, low=0.45, lower=0.1)]

    result = (await runtime(flow).run("flow", input=findings)).result

    origin = {"source": "a", "sources": ["a"]}
    assert result == {
        "accepted": [
            {"id": "high", "confidence": 0.75, **origin},
            {"id": "low", "confidence": 0.8, "rescored_from": 0.45, **origin},
        ],
        "rejected": [{"id": "lower", "confidence": 0.2, "rescored_from": 0.1, **origin}],
    }


@pytest.mark.parametrize("answer", ["text", [{"id": 1}], found(x=92), found(x=True)])
async def test_a_finding_needs_a_confidence_from_0_to_1(desk, answer):
    desk.flow("pattern: confidence_filter, agents: [a]", a=answer)

    error = (await desk.run()).error

    assert error.kind == "output"
    assert error.message.startswith('"a" should give findings that each have a confidence from 0')


async def test_an_answer_that_is_no_finding_is_quoted(desk):
    desk.flow("pattern: confidence_filter, agents: [a]", a="Looks fine.")

    assert (await desk.run()).error.message.endswith("and gave Looks fine.")


async def test_findings_whose_key_is_empty_stay_apart(runtime):
    findings = [{"id": None, "what": what, "confidence": 0.9} for what in ("SQL", "XSS")]
    flow = covey.ConfidenceFilter("flow", findings="input")

    outcome = await runtime(flow).run("flow", input=findings)

    assert [each["what"] for each in outcome.result["accepted"]] == ["SQL", "XSS"]
