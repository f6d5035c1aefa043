"""An OpenAPI document shaped like those of large public APIs: resources that refer to one another."""

RECORD = {"id": "7", "name": "chisel", "price": 9.5, "tags": ["wood", "steel"]}


def document(resources):
    """Four operations for each resource."""
    paths, schemas = {}, {}
    for n in range(resources):
        described = {"description": f"A property of resource {n}, as the dashboard shows it to its owner."}
        fields = {
            "name": {"type": "string", **described},
            "price": {"type": "number", **described},
            "tags": {"type": "array", "items": {"type": "string"}, **described},
            **{f"detail_{k}": {"type": "string", "nullable": True, **described} for k in range(8)},
        }
        links = {f"related_{k}": {"$ref": f"#/components/schemas/Thing{k}"} for k in range(n - n % 5, n)}
        schemas[f"NewThing{n}"] = {"type": "object", "required": ["name"], "properties": fields}
        schemas[f"Thing{n}"] = {"type": "object", "properties": {"id": {"type": "string"}, **fields, **links}}
        reply = {"responses": {"200": {"description": "The resource", **_json(f"Thing{n}")}}}
        write = {"requestBody": {"required": True, **_json(f"NewThing{n}")}, **reply}
        by_id = [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]
        expand = [{"name": "expand", "in": "query", "schema": {"type": "boolean"}}]
        paths[f"/things{n}"] = {"post": {"operationId": f"create{n}", **write}}
        paths[f"/things{n}/{{id}}"] = {
            "get": {"operationId": f"get{n}", "parameters": by_id + expand, **reply},
            "put": {"operationId": f"replace{n}", "parameters": by_id, **write},
            "delete": {"operationId": f"delete{n}", "parameters": by_id, **reply},
        }
    about = {"title": "bench", "version": "1"}
    return {"openapi": "3.0.3", "info": about, "paths": paths, "components": {"schemas": schemas}}


def _json(name):
    return {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}}}
