"""Makes up a value that fits a JSON schema, to show a caller what to send."""

from typing import Any

_TEXTS = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T12:00:00Z",
    "time": "12:00:00",
    "email": "ada@example.com",
    "uri": "https://example.com",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def example_of(schema: dict[str, Any], definitions: dict[str, Any]) -> Any:
    match schema:
        case {"examples": [value, *_]} | {"enum": [value, *_]} | {"const": value}:
            return value
        case {"$ref": str(reference)}:
            others = dict(definitions)  # so that a type which contains itself comes to an end
            found = others.pop(reference.rpartition("/")[2], None)
            return found and example_of(found, others)
        case {"anyOf": [first, *_]} | {"oneOf": [first, *_]}:
            return example_of(first, definitions)
        case {"type": "object"}:
            fields = schema.get("properties", {})
            return {key: example_of(fields[key], definitions) for key in schema.get("required", ())}
        case {"type": "array"}:
            items = schema.get("prefixItems") or [schema.get("items", {})]
            return [example_of(item, definitions) for item in items]
        case {"type": "integer" | "number"}:
            return schema.get(
                "minimum", schema.get("maximum", schema.get("exclusiveMinimum", 0) + 1)
            )
        case {"type": "boolean"}:
            return True
    return _TEXTS.get(schema.get("format", ""), "text")
