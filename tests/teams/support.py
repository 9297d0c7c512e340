"""What the tests of teams share."""

import json
from decimal import Decimal

from tests.emulator import Say

CLAUDE = "anthropic/claude-sonnet-5-6"
GPT = "openai/gpt-6.2-sol"
OPEN = "lab/qwen3:8b"
THINKS_ON_A_BUDGET = "anthropic/claude-haiku-4-5"
FORMATS = {"anthropic": CLAUDE, "responses": GPT, "chat": OPEN}
KEY = "sk-marker-0123456789abcdef"
PRICE = {"input_usd": 2, "output_usd": 10, "cached_usd": 0.2}


def settings(model, url, context=None):
    """The text of covey.yaml, with one price for every format."""
    providers = {"lab": {"api": "chat", "base_url": f"{url}/v1", "api_key_env": "LAB_KEY"}}
    for each in (*FORMATS.values(), THINKS_ON_A_BUDGET):
        provider, _, name = each.partition("/")
        known = PRICE | ({"context": context} if context else {})
        providers.setdefault(provider, {}).setdefault("models", {})[name] = known
    retry = {"initial_delay": 0, "max_attempts": 2}
    return json.dumps({"model": model, "providers": providers, "retry": retry})


def dollars(input_tokens, output_tokens, cached_tokens=0):
    fresh = input_tokens - cached_tokens
    return (2 * fresh + Decimal("0.2") * cached_tokens + 10 * output_tokens) / Decimal(1_000_000)


def agent(name, instructions="", **frontmatter):
    """An agent's file. Its instructions open with its name, by which `speaker` knows it."""
    lines = [f"{key}: {json.dumps(value)}" for key, value in ({"tools": []} | frontmatter).items()]
    return {f"agents/{name}.md": "\n".join(["---", *lines, "---", f"{name}: {instructions}"])}


def speaker(seen):
    return seen.system.partition(":")[0]


def by_agent(**scripts):
    """For `emulator.respond`: each agent's answers in turn. A function is given the request."""

    def respond(seen):
        answer = scripts[speaker(seen)][sum(said.role == "assistant" for said in seen.messages)]
        return answer(seen) if callable(answer) else answer

    return respond


def delegate(*tasks):
    return Say(calls=[("delegate", {"agent": name, "prompt": prompt}) for name, prompt in tasks])


def results(seen):
    return [said for said in seen.messages if said.role == "tool"]


def completed(outcome):
    """The result, or a failure that shows what happened instead."""
    assert (outcome.status, outcome.error) == ("completed", None)
    return outcome.result
