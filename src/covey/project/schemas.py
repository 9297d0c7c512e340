"""JSON Schemas for editors, made from the models that read the files."""

import ast
import inspect
from functools import cache
from itertools import pairwise
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from covey.adapters.declared import KINDS
from covey.agents.model import THINKING_KEYS
from covey.project.descriptions import DESCRIPTIONS
from covey.project.markdown import Frontmatter
from covey.project.settings import Settings
from covey.project.workflows import WorkflowFile
from covey.types.messages import Effort
from covey.types.values import Json
from covey.workflows.fan_in import STRATEGIES
from covey.workflows.patterns import PATTERNS
from covey.workflows.spec import Spec
from covey.workflows.step import STEP_KEYS, Step
from covey.workflows.waiting import WAIT_KEYS, WaitKeys

_TEXT, _NULL = {"type": "string"}, {"type": "null"}
_REFERENCE = _TEXT | {"pattern": r"^[\w.]+:[\w.]+$"}
_STRATEGY = {"anyOf": [{"enum": list(STRATEGIES)}, _REFERENCE]}
# The schemas of fields that have validator functions, which Pydantic cannot infer.
_ACCEPTED: dict[str, Json] = {
    "fan_in": _STRATEGY,
    "merge_strategy": _STRATEGY,
    "description": {"type": ["string", "null"]},
    "usd": {"type": ["number", "string", "null"], "minimum": 0, "pattern": r"^[\d.]+$"},
    "input_schema": {"type": ["object", "null"]},
    "output": {"anyOf": [{"type": "object"}, _REFERENCE, _NULL]},
    "thinking": {
        "anyOf": [
            {"enum": ["off", *get_args(Effort), True, False, None]},
            {"type": "integer", "minimum": 1},
            {"type": "object", "propertyNames": {"enum": [*THINKING_KEYS]}},
        ]
    },
}


def schema_of(kind: str) -> Json:
    """`kind` is `covey`, `workflow` or `agent`."""
    title, build = {
        "covey": ("covey.yaml", _settings),
        "workflow": ("A covey workflow file", _workflows),
        "agent": ("The frontmatter of a covey agent", _frontmatter),
    }[kind]
    root, definitions = build()
    # The draft that editors support best.
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": title}
    return head | root | {"definitions": dict(sorted(definitions.items()))}


def _settings() -> tuple[Json, Json]:
    definitions = _definitions(Settings)
    root = definitions.pop("Settings")
    # A key whose entries are all commented out counts as absent.
    for part in (root, definitions["PolicySettings"]):
        for key, value in part["properties"].items():
            about = {"description": value.pop("description", key)}
            part["properties"][key] = about | {"anyOf": [value, _NULL]}
    definitions["McpServerSettings"]["anyOf"] = [{"required": ["command"]}, {"required": ["url"]}]
    scalar = {"type": ["string", "number", "boolean"]}
    for name in ("McpServerSettings", "CommandAgent"):
        properties = definitions[name]["properties"]
        properties["args"]["items"] = properties["env"]["additionalProperties"] = scalar
    for name in ("McpServerSettings", "HttpAgent", "A2AAgent"):
        definitions[name]["properties"]["headers"]["additionalProperties"] = scalar
    definitions["McpAgent"]["required"] = ["tool"]
    definitions["Declaration"]["oneOf"] = [{"required": [kind]} for kind in KINDS]
    return root | {"type": ["object", "null"]}, definitions


def _frontmatter() -> tuple[Json, Json]:
    definitions = _definitions(Frontmatter)
    return definitions.pop("Frontmatter") | {"type": ["object", "null"]}, definitions


def _workflows() -> tuple[Json, Json]:
    specs = {name: pattern.spec_type for name, pattern in PATTERNS.items()}
    definitions = _definitions(WorkflowFile, Spec, Step, WaitKeys, *specs.values())
    root, common = definitions.pop("WorkflowFile"), definitions["Spec"]["properties"]
    own = {key: _ref(f"Variant/then/else/properties/{key}") for key in STEP_KEYS}
    head: Json = {"pattern": {"enum": list(specs)}, "name": {"type": ["string", "null"]}}
    head = {key: value | {"description": DESCRIPTIONS[key]} for key, value in head.items()}
    for part in (root, *(definitions[spec.__name__] for spec in specs.values())):
        for key, value in part["properties"].items():
            if value == common.get(key):
                part["properties"][key] = _ref(f"Spec/properties/{key}")
        if part is not root:
            part["properties"] = head | part["properties"] | own
    choices = [
        {
            "if": {"properties": {"pattern": {"const": name}}}
            | ({} if name == "sequential" else {"required": ["pattern"]}),
            "then": _ref(spec.__name__),
        }
        for name, spec in specs.items()
    ]
    definitions["Workflow"] = {"type": "object", "properties": head, "allOf": choices}
    root["properties"]["orchestration"]["additionalProperties"] = _workflow_without(*STEP_KEYS)
    for name, nested in (("Step", _workflow_without("weight")), ("Variant", _ref("Workflow"))):
        step = definitions[name]
        del step["required"]
        step["anyOf"] = [{"required": ["agent"]}, {"required": ["name"]}]
        mapping = {"if": {"required": ["pattern"]}, "then": nested, "else": step}
        definitions[name] = {"if": {"type": "object"}, "then": mapping, "else": _TEXT}
    waits = {"type": "object", "anyOf": [{"required": [key]} for key in WAIT_KEYS]}
    definitions["Step"] = {"if": waits, "then": _ref("WaitKeys"), "else": definitions["Step"]}
    short = {"type": ["string", "array"], "items": _ref("Step"), "minItems": 1}
    branch = {"if": {"required": ["pattern"]}, "then": _ref("Step"), "else": definitions["Branch"]}
    definitions["Branch"] = {"if": {"type": "object"}, "then": branch, "else": short}
    return root, definitions


def _workflow_without(*keys: str) -> Json:
    return {"allOf": [_ref("Workflow")], "properties": dict.fromkeys(keys, False)}


def _ref(name: str) -> Json:
    return {"$ref": f"#/definitions/{name}"}


def _definitions(*models: type[BaseModel]) -> Json:
    return models_json_schema(
        [(model, "validation") for model in models],
        by_alias=False,
        ref_template="#/definitions/{model}",
        schema_generator=_Generator,
    )[1]["$defs"]


class _Generator(GenerateJsonSchema):
    """Adds each field's description and its aliases."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made, model = super().model_schema(schema), schema["cls"]
        properties, required = made["properties"], made.get("required", [])
        made.pop("title", None)
        for key, field in model.model_fields.items():
            if key not in properties:  # It is only for Python.
                continue
            if key in _ACCEPTED:
                properties[key] = dict(_ACCEPTED[key])
            if about := _docstring(model, key) or DESCRIPTIONS.get(key):
                properties[key]["description"] = about
            if field.alias:  # Files accept only the alias, as for a key that Python reserves.
                properties[field.alias] = properties.pop(key)
                continue
            names = [key, *getattr(field.validation_alias, "choices", ())]
            names = list(dict.fromkeys(names))
            properties |= {name: dict(properties[key]) for name in names}
            if key in required and len(names) > 1:
                required.remove(key)
                made.setdefault("allOf", []).append({"anyOf": [{"required": [n]} for n in names]})
        return made


def _docstring(model: type, key: str) -> str | None:
    owners = (each for each in model.__mro__ if each.__module__.startswith("covey."))
    return next(filter(None, (_docstrings(each).get(key) for each in owners)), None)


@cache
def _docstrings(model: type) -> dict[str, str]:
    """Reads field docstrings from source. Pydantic's option for this would slow every start."""
    (definition,) = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(str(text))):
                found[key] = " ".join(text.split())
    return found
