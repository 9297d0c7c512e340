"""How often `tool_search` has the right tool among its first five results, out of 1,000 tools.

The tools, questions and labels are the Berkeley Function Calling Leaderboard's, from the bfcl-eval
package. Each query is a user's question as it stands, and not a model's own search words.

    uv pip install --no-deps --target /tmp/bfcl bfcl-eval
    uv run python benchmarks/tool_search.py /tmp/bfcl/bfcl_eval/data
"""

import json
import random
import sys
import time
from pathlib import Path

from covey.agents.tool_search import RESULTS, ToolIndex
from covey.types.messages import ToolSpec

TOOLS, SEEDS = 1000, 5
SETS = {
    "written by the authors": ["simple_python", "simple_java", "simple_javascript", "multiple"],
    "contributed by users": ["live_simple", "live_multiple"],
}


def lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def cases(data: Path, names: list[str]) -> list[tuple[str, dict, list[dict]]]:
    """Each question that takes one call, with the right tool and the others that it offers."""
    found = []
    for name in names:
        file = f"BFCL_v4_{name}.json"
        answers = lines(data / "possible_answer" / file)
        for case, answer in zip(lines(data / file), answers, strict=True):
            (call,) = answer["ground_truth"]
            question = " ".join(m["content"] for m in case["question"][0] if m["role"] == "user")
            right = next(each for each in case["function"] if each["name"] in call)
            found.append((question, right, case["function"]))
    return found


def main() -> None:
    data = Path(sys.argv[1])
    by_set = {title: cases(data, names) for title, names in SETS.items()}
    everything = [case for each in by_set.values() for case in each]
    # A name may have several wordings. The first that a question is labelled with stands for it.
    tools = {tool["name"]: tool for *_, offered in reversed(everything) for tool in offered}
    tools |= {right["name"]: right for _, right, _ in reversed(everything)}
    hits: dict[str, list[bool]] = {title: [] for title in SETS}
    build = search = 0.0
    for seed in range(SEEDS):
        chosen = {name: tools[name] for name in random.Random(seed).sample(sorted(tools), TOOLS)}
        began = time.perf_counter()
        index = ToolIndex(
            [ToolSpec(n, t["description"], t["parameters"]) for n, t in chosen.items()]
        )
        build += (built := time.perf_counter()) - began
        for title, questions in by_set.items():
            hits[title] += [
                right["name"] in index.search(question, RESULTS)
                for question, right, _ in questions
                if chosen.get(right["name"]) == right
            ]
        search += time.perf_counter() - built
    hits["all"] = [hit for each in list(hits.values()) for hit in each]
    for title, each in hits.items():
        print(f"{title}: {sum(each) / len(each):.1%} of {len(each) // SEEDS:,} questions a draw")
    per_search = 1000 * search / len(hits["all"])
    print(f"index: {1000 * build / SEEDS:.0f} ms; search: {per_search:.1f} ms")


if __name__ == "__main__":
    main()
