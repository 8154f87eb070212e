"""Ten JSON Schemas of the kinds that users send."""

WORD = {"type": "string", "maxLength": 12}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["calm", "très triste", None, 3]}, sure={"type": "boolean"}),
    {"type": "array", "items": WORD, "minItems": 1, "maxItems": 3},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    {"anyOf": [record(kind={"const": "a"}, size={"type": "integer", "maximum": 9, "minimum": -9}), {"type": "null"}]},
    {"$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}, "$ref": "#/$defs/node"},
    {"type": "array", "prefixItems": [{"type": "boolean"}, WORD], "items": False, "minItems": 2},
    record(title=WORD, tag=WORD) | {"required": ["title"]},
    record(shop=record(city=WORD), price={"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0, "maximum": 500}),
    {"allOf": [{"type": "string", "minLength": 3}, {"maxLength": 20}]},
]
