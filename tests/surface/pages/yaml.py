"""docs/yaml.md, from the schemas of the models that read the files."""

import json

from covey.project.markdown import Frontmatter
from covey.project.schemas import _definitions
from covey.project.settings import Settings
from covey.workflows.patterns import PATTERNS
from covey.workflows.spec import Spec
from covey.workflows.step import Step
from covey.workflows.waiting import WaitKeys
from tests.surface.pages.markdown import UNDOCUMENTED, link, names, table


class Page:
    def __init__(self):
        self._definitions = {}
        self._headings = {}  # By schema, so that a mapping that several keys take is listed once.

    def settings(self):
        self._definitions = _definitions(Settings)
        yield from self._keys(self._definitions["Settings"], "")

    def agent(self):
        self._definitions = _definitions(Frontmatter)
        yield from self._keys(self._definitions["Frontmatter"], "Agent: ")

    def workflow(self):
        specs = {name: pattern.spec_type for name, pattern in PATTERNS.items()}
        self._definitions = found = _definitions(Spec, Step, WaitKeys, *specs.values())
        self._headings[str(found["Step"])] = "Step"
        yield from self._keys(found["Spec"], "Workflow: ")
        for heading, name in (("Step", "Step"), ("Waiting step", "WaitKeys")):
            yield f"### {heading}"
            yield from self._keys(found[name], f"{heading}: ")
        for name, spec in specs.items():
            yield f"### Pattern: {name}"
            yield from self._keys(found[spec.__name__], f"{name}.", found["Spec"]["properties"])

    def _keys(self, schema, prefix, inherited=()):
        """A mapping's table, and then a section for each mapping within it."""
        spellings, nested, rows = {}, [], []
        for key, value in schema["properties"].items():
            if key not in inherited:  # An alias has the same schema as its key.
                spellings.setdefault(str(value), []).append(key)
        for keys in spellings.values():
            value = schema["properties"][keys[0]]
            kind = self._type(value, prefix + keys[0], nested)
            default = "required" if keys[0] in schema.get("required", ()) else _default(value)
            rows.append((names(keys), kind, default, value.get("description", UNDOCUMENTED)))
        yield schema.get("description")
        yield table(("Key", "Type", "Default", "Meaning"), rows)
        for path, each in nested:
            yield f"### {path}"
            yield from self._keys(each, f"{path}.")

    def _type(self, schema, path, nested):
        match schema:
            case {"$ref": reference}:
                name = reference.rpartition("/")[2]
                target = self._definitions[name]
                if str(target) not in self._headings:
                    self._headings[str(target)] = path
                    nested.append((path, target))
                heading = self._headings[str(target)]
                return link("step" if heading == "Step" else "mapping", heading)
            case {"anyOf": choices}:
                kinds = dict.fromkeys(self._type(each, path, nested) for each in choices)
                return " or ".join(filter(None, kinds))
            case {"enum": values}:
                return names(_yaml(each) for each in values if each is not None)
            case {"const": value}:
                return f"`{_yaml(value)}`"
            case {"type": list(kinds)}:
                return " or ".join(kind for kind in kinds if kind != "null")
            case {"type": "array", "items": item} if item:
                return f"list of {_grouped(self._type(item, path, nested))}"
            case {"additionalProperties": dict(item)}:
                return f"{_grouped(self._type(item, f'{path}.NAME', nested))} by name"
            case {"patternProperties": patterns}:
                return f"{self._type(*patterns.values(), f'{path}.NAME', nested)} by name"
        kind = schema.get("type", "any")
        return {"null": "", "object": "mapping", "array": "list"}.get(kind, kind)


def _grouped(kind):
    return f"({kind})" if " or " in kind else kind


def _default(schema):
    return "" if schema.get("default") in (None, "", [], {}) else f"`{_yaml(schema['default'])}`"


def _yaml(value):
    return value if isinstance(value, str) else json.dumps(value)
