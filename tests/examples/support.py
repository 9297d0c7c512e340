"""Ways to read an example's settings, and what its agents were told."""

from ruamel.yaml import YAML


def policy_with(project, sandbox, *allow):
    """The example's own policy, since a keyword of `Runtime.load` would replace it whole."""
    policy = YAML(typ="safe").load(project / "covey.yaml")["policy"]
    return policy | {"sandbox": sandbox, "allow": [*policy["allow"], *allow]}


def results(model, agent):
    """The tool results in the agent's last request."""
    last = [request for request in model.requests if request.agent == agent][-1]
    return [message for message in last.messages if message.role == "tool"]
