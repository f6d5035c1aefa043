"""The quick check never vouches for a value that jsonschema refuses."""

import random

from jsonschema import Draft202012Validator

from ferrule.catalog.quick_check import surely_fits

TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]


def any_value(rng, depth=2):
    if depth and (roll := rng.random()) < 0.5:
        items = [any_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        return items if roll < 0.2 else {rng.choice("abc"): item for item in items}
    return rng.choice([None, True, False, 0, 1, 2, 1.0, 1.5, "", "a", "ab"])


def any_schema(rng, depth=2):
    if not depth or rng.random() < 0.1:
        return rng.choice([True, False, {"type": rng.choice(TYPES)}])
    one, other = any_schema(rng, depth - 1), any_schema(rng, depth - 1)
    keywords = {
        "type": rng.choice([rng.choice(TYPES), rng.sample(TYPES, 3)]),
        "enum": [any_value(rng, 0), "a"],
        "required": ["a"],
        **dict.fromkeys(["properties", "patternProperties"], {"a": one, "b": other}),  # noqa: RUF024
        **dict.fromkeys(["anyOf", "prefixItems"], [one, other]),  # noqa: RUF024
        **dict.fromkeys(["items", "additionalProperties", "not"], other),
        **dict.fromkeys(["minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"], 1),
    }
    return dict(rng.sample(sorted(keywords.items()), rng.randint(1, 3)))


def test_it_agrees_with_jsonschema_wherever_it_vouches():
    rng, vouched = random.Random(1), 0
    for _ in range(10_000):
        schema, value = any_schema(rng), any_value(rng)
        if surely_fits(schema, value):
            vouched += 1
            assert Draft202012Validator(schema).is_valid(value), (schema, value)
    assert vouched > 2_000
