"""A handbook with a restricted part, and an agent that cites the best passage for its prompt."""

import json

import covey
from covey.testing import ScriptedModel, call
from tests.support import write_files

FILES = {
    "handbook/leave.md": "# Leave\n\n## Parents\n\nNew parents get sixteen weeks off.\n",
    "handbook/hr/salaries.md": "# Salaries\n\nThe director earns ninety thousand.\n",
}
ACCESS = [{"paths": ["handbook/hr"], "users": ["ann"], "labels": {"team": "hr"}}]
KNOWLEDGE = {"handbook": {"paths": ["handbook"], "access": ACCESS}}
PARENTS = {
    "source": "handbook/leave.md",
    "location": "Leave > Parents, line 5",
    "heading": "Leave > Parents",
    "page": None,
    "lines": [5, 5],
    "text": "New parents get sixteen weeks off.",
}


def _reply(request):
    last = request.messages[-1]
    if last.role == "user":
        return call("search_knowledge", query=last.text)
    found = json.loads(last.text)
    return f"See [{found[0]['id']}]." if found else "I cannot say."


def handbook_in(folder, files=FILES):
    """Writes the files, and returns the settings of a runtime that searches them by words."""
    memory = {"embedder": "tfidf"}
    return {"folder": write_files(folder, files), "knowledge": KNOWLEDGE, "memory": memory}


def librarian():
    return covey.ModelAgent("librarian", model=ScriptedModel(_reply), knowledge=["handbook"])
