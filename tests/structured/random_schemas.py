"""Random schemas out of all keywords, and random values. Both draw on so few names, numbers and letters that
a value often fits a schema, and often just fails to."""

import itertools
import json

import jsonschema

# Draft 7's `dependencies` is still widely written, so it holds under any draft.
Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"]}
)
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER

KEYS = ["a", "b", "c", "x1", 'é"']
NUMBERS = [-12, -3, -1, 0, 1, 2, 3, 4, 6, 7, 10, 12, 100, 1000, -2.5, -0.5, 0.25, 0.5, 1.5, 2.75, 99.5]
STRINGS = ["", "a", "b", "ab", "ba", "abc", "aab", "a b", " ", "7", "12", "true", "null", "[1]", "é", "😀"]
STRINGS += ["a\nb", 'a"b', "\\", "/a", "2024-02-29", "2023-02-29", "10.0.0.1", "abcabcabc"]
PATTERNS = [
    "a",
    "^a",
    r"b\Z",
    r"^[a-c]+\Z",
    "[^ ]",
    "^/",
    r"^[0-9]{1,2}\Z",
    '"',
    r"\\",
    r"\n",
    "é|😀",
    "^(?!a)",
]
PATTERNS += [r"^(?=.*b)[a-c]{2,4}\Z", r"(^|[ /])a", r"^(ab|c)*\Z", r"^[^b]*\Z"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]


def is_valid(value, schema):
    return Validator(schema, format_checker=FORMATS).is_valid(value)


def random_value(random, depth=2):
    kind = random.choice("nnsssoal" if depth else "nnsssl")
    if kind == "o":
        keys = random.sample(KEYS, random.choice([0, 1, 1, 2, 2, 3]))
        return {key: random_value(random, random.randrange(depth)) for key in keys}
    if kind == "a":
        return [random_value(random, random.randrange(depth)) for _ in range(random.randrange(4))]
    return random.choice({"n": NUMBERS, "s": STRINGS, "l": [True, False, None]}[kind])


def values_near(random, schema, root, depth=3):
    """A value that fits some of the schema's keywords."""
    if not isinstance(schema, dict) or not depth:
        return random_value(random, 1)
    others = [*schema.get("allOf", []), *schema.get("anyOf", []), *schema.get("oneOf", [])]
    others += [root["$defs"]["d"]] if "$ref" in schema else []
    if others and random.random() < 0.5:
        return values_near(random, random.choice(others), root, depth - 1)
    if "const" in schema or "enum" in schema:
        return random.choice(schema.get("enum") or [schema.get("const")])
    if schema.get("type") == "object" or "properties" in schema:
        members = schema.get("properties", {})
        keys = [
            key
            for key in KEYS
            if key in schema.get("required", []) or random.random() < (0.6 if key in members else 0.1)
        ]
        rest = schema.get("additionalProperties")
        return {key: values_near(random, members.get(key, rest), root, depth - 1) for key in keys}
    if schema.get("type") == "array":
        items = [*schema.get("prefixItems", []), *[schema.get("items")] * 3][: random.randrange(4)]
        return [values_near(random, item, root, depth - 1) for item in items]
    pools = {"string": STRINGS, "integer": NUMBERS, "number": NUMBERS}
    return random.choice(pools.get(str(schema.get("type")), [random_value(random, 1)]))


def orders(value):
    """The value with its members in each order, since a grammar has one order."""
    if isinstance(value, list):
        return [list(items) for items in itertools.product(*map(orders, value))]
    if not isinstance(value, dict):
        return [value]
    return [
        dict(zip(keys, members, strict=True))
        for keys in itertools.permutations(value)
        for members in itertools.product(*(orders(value[key]) for key in keys))
    ]


class Maker:
    """With `explicit`, an object that names members also says whether it has others. With `typed`, each
    schema has a `type`."""

    def __init__(self, random, explicit, typed):
        self.random, self.explicit, self.typed = random, explicit, typed

    def some(self, items, most=2):
        return self.random.sample(items, self.random.randint(1, most))

    def inner(self, depth):
        """For a member or an item, where the definition may refer to itself."""
        return {"$ref": "#/$defs/d"} if self.random.random() < 0.1 else self.schema(depth - 1)

    def typed_keywords(self, depth):
        pick, count = self.random.choice, lambda: self.random.randrange(4)
        number = {
            name: lambda: pick(NUMBERS)
            for name in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
        }
        number["multipleOf"] = lambda: pick([2, 3, 10, 0.5, 0.25, 1.5, 0.1])
        return {
            "integer": number,
            "number": number,
            "string": {
                "minLength": count,
                "maxLength": lambda: pick([0, 1, 2, 3, 10]),
                "pattern": lambda: pick(PATTERNS),
                "format": lambda: pick(["date", "ipv4", "password"]),
            },
            "array": {
                "items": lambda: self.inner(depth),
                "prefixItems": lambda: [self.inner(depth) for _ in range(pick([1, 2]))],
                "minItems": count,
                "maxItems": count,
                "contains": lambda: self.inner(depth),
                pick(["uniqueItems", "minContains", "maxContains", "unevaluatedItems", *["title"] * 8]): None,
            },
            "object": {
                "required": lambda: self.some(KEYS),
                "additionalProperties": lambda: self.inner(depth),
                "patternProperties": lambda: {p: self.inner(depth) for p in self.some(["^x", "[ab1]", "é"])},
                "propertyNames": lambda: pick([{"maxLength": 1}, {"pattern": "^[a-c]"}, {"enum": KEYS[1:]}]),
                "minProperties": lambda: pick([0, 1, 1, 2]),
                "maxProperties": count,
                "dependentRequired": lambda: {pick(KEYS): self.some(KEYS)},
                pick(["dependencies", "dependentSchemas"]): lambda: {
                    pick(KEYS): self.schema(depth - 1, "object")
                },
                pick(["unevaluatedProperties", *["title"] * 3]): None,
            },
        }

    def applicators(self, depth, kind):
        def one():
            return self.schema(depth - 1, kind)

        def several():
            return [one() for _ in range(self.random.choice([1, 2, 2, 3]))]

        return self.random.choice(
            [
                lambda: {"allOf": several()},
                lambda: {"anyOf": several()},
                lambda: {"oneOf": several()},
                lambda: {"not": one()},
                lambda: {"if": one(), **{branch: one() for branch in self.some(["then", "else"])}},
            ]
        )()

    def schema(self, depth, kind=None):
        chance, pick = self.random.random, self.random.choice
        if chance() < 0.06:
            return chance() < 0.7
        if not kind or chance() < 0.15:
            kind = pick(TYPES + ["object", "array", "string"] if depth > 0 else TYPES[:5])
        schema = pick(
            [{"type": kind}] * 5 + [{"type": sorted({kind, pick(TYPES)})}] + [{}, {}] * (not self.typed)
        )
        if kind == "object" and depth >= 0 and chance() < 0.7:
            schema["properties"] = {key: self.inner(depth) for key in self.some(KEYS, 3)}
        keywords = self.typed_keywords(depth).get(kind, {}) if depth >= 0 or kind in TYPES[:5] else {}
        fixed = {"title": "t", "uniqueItems": True, "minContains": pick([0, 1, 2]), "maxContains": 1}
        for name in self.random.sample(list(keywords), min(len(keywords), pick([0, 1, 1, 2, 3]))):
            schema[name] = keywords[name]() if keywords[name] else fixed.get(name, False)
        if (
            self.explicit
            and {"properties", "patternProperties"} & set(schema)
            and "unevaluatedProperties" not in schema
        ):
            schema.setdefault("additionalProperties", chance() < 0.6)
        if chance() < 0.12:
            values = [values_near(self.random, {"type": kind}, {}) for _ in range(4)]
            schema |= pick([{"enum": values}, {"const": values[0]}, {"enum": values, "const": values[0]}])
        if depth > 0 and chance() < 0.45:
            schema |= self.applicators(depth, kind)
        return schema


def random_schema(random, kind=None, explicit=False, typed=False):
    maker = Maker(random, explicit, typed)
    schema = maker.schema(2, kind)
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    if random.random() < 0.1:
        schema["$ref"] = "#/$defs/d"
    if "#/$defs/d" in json.dumps(schema):
        schema["$defs"] = {"d": maker.schema(1, kind)}
    return schema
