"""Every route, and for the JSON API what it takes and gives. `?` marks what may be left out."""

from fastapi.routing import iter_route_contexts

from covey.server.app import _routes


def lines():
    app = _routes()
    document = app.openapi()
    routes = {
        (route.path_format, method)
        for route in iter_route_contexts(app.routes)
        for method in route.methods
    }
    for path, method in sorted(routes):
        yield f"{method} {path}"
        operation = document["paths"].get(path, {}).get(method.lower(), {})
        yield from (f"    {line}" for line in _operation(operation))
    for name, schema in sorted(document["components"]["schemas"].items()):
        yield f"shape {name}" + ("" if "properties" in schema else f" = {_type(schema)}")
        for key, field in sorted(schema.get("properties", {}).items()):
            yield f"    {key}{'?' * (key not in schema.get('required', ()))}: {_type(field)}"


def _operation(operation):
    for each in operation.get("parameters", ()):
        if each["in"] != "path":
            name = each["name"] + "?" * (not each["required"])
            yield f"{each['in']} {name}: {_type(each['schema'])}"
    answers = {code: each for code, each in operation.get("responses", {}).items() if code < "4"}
    for label, message in [("body", operation.get("requestBody")), *sorted(answers.items())]:
        for media_type, content in (message or {}).get("content", {}).items():
            is_json = media_type == "application/json"
            yield f"{label} {_type(content['schema']) if is_json else media_type}"


def _type(schema):
    match schema:
        case {"$ref": reference}:
            return reference.rpartition("/")[2]
        case {"anyOf": choices}:
            return " | ".join(sorted(map(_type, choices)))
        case {"enum": values}:
            return " | ".join(sorted(map(repr, values)))
        case {"type": "array", "items": item}:
            return f"list[{_type(item)}]"
    return schema.get("type", "any")
