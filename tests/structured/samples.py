"""Grammars and structural tags that cover their syntax. tools/record_grammars.py runs after a change."""

from structured.probe import schema_rule

EBNF = {
    "arithmetic": 'root ::= expr ("=" expr)*\nexpr ::= term ([-+*/] term)*\n'
    'term ::= num | "(" expr ")"\nnum ::= [0-9]+',
    "left recursion": 'root ::= root "a" | other "b" | "c"\nother ::= root "d" | other "e" | ""',
    "hidden recursion": 'root ::= maybe root "a" | "b"\nmaybe ::= "c"?',
    "ambiguous": 'root ::= root root | "(" root ")" | [ab]',
    "palindromes": 'root ::= "a" root "a" | "b" root "b" | "" | "c"',
    "counts": 'root ::= [a-c]{2} "-"{0,2} ("x" | "yz"){1,} "!"{ 1 , 2 } "no"{0}',
    "layout": '# a comment\nroot ::=\n  first-name |  # more\n  "b#" ( )\n\n'
    'first-name ::= "a" last.name_2\nlast.name_2 ::= "c"*',
    "escapes": r'root ::= "\"\\\n\t\x41\u00e9\U0001F600" [\]\-\x30-\x32\u4e00-\u4e03] "中"',
    "negated classes": r'root ::= "<" [^\x00-\x60] [^] [^>]* ">"',
    "a rule that never ends": 'root ::= "a" loop | "ab"\nloop ::= "c" loop',
    "options and hints": 'root ::= item "," (=[a-z])\nitem[capture="x"] ::= [a-b]+',
    "regex macro": r'root ::= "ID-" Regex("[0-9]{2}\\.x?") Regex("ab", flags="i") Regex("[\"a-c]", '
    r"json_string=true)",
    "substring": 'root ::= "<" Substring("abc", "de", "fg") ">"',
    "dispatch": 'root ::= TagDispatch(("ab", body), ("cc1", body), excludes=("0",)) "0"\nbody ::= [x-z]{2}',
    "one dispatch": 'root ::= TagDispatch(("a", body), loop_after_dispatch=false)\nbody ::= [x-z]{2}',
}
LARK = {
    "lists": 'start: value\nvalue: "x" | "(" value ")" | "[" [value ("," value)*] "]"',
    "ignored": "%import common (INT, WS)\n%import common.CNAME -> NAME\n%ignore WS\n"
    'start: NAME "=" INT (";" INT)*',
    "layout": '// a comment\n?start: "a" -> first\n    | "b" _rest  # more\n\n    | \n!_rest: ("c"\n'
    '  | "d")~2..3 "e"~2',
    "terminals": 'start: WORD " " "yes"i\nWORD: LETTER{2,3} "!"{,1}\nLETTER: "a".."c" | /[0-9]/',
    "regexes": r"start: /a.b/ /c.d/s /e\/f+/i",
    "numbers": "%import common.SIGNED_NUMBER\n%import common.ESCAPED_STRING\n"
    'start: SIGNED_NUMBER " " ESCAPED_STRING',
    "nested": 'start: "[" %lark {\n%ignore " "\nstart: "a" "b"\n} "]" %regex {"substring_chars": "xyé"}',
    "json": 'start: "=" %json {"enum": [1, "a", null]} ";"',
    "initial skip": '%grammar_options {"allow_initial_skip": true}\n%ignore "_"\nstart: "a"+',
}


def text(value):
    return {"type": "const_string", "value": value}


def regex(pattern):
    return {"type": "regex", "pattern": pattern}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


TAGS = [tag("a1", regex("[xy]"), ";"), tag("a2", schema_rule({"enum": [1, "b"]}), ["]", "}"])]
FORMATS = {
    "sequence": {
        "type": "sequence",
        "elements": [text("a"), {"type": "optional", "content": text("b")}, regex("c|d")],
    },
    "loops": {"type": "or", "elements": [{"type": kind, "content": text(kind)} for kind in ["star", "plus"]]},
    "repeat": {"type": "repeat", "min": 2, "max": -1, "content": regex("[ab]")},
    "any text": tag("<", {"type": "any_text", "excludes": ["a"]}, "1"),
    "short text": tag("<", {"type": "any_text", "max_chars": 3}, "]"),
    "dispatch": {"type": "dispatch", "rules": [["a", regex("[0-9]")], ["b", text("!")]], "excludes": ["c"]},
    "one dispatch": {"type": "dispatch", "rules": [["a", regex("[0-9]")]], "loop": False},
}
for one in [False, True]:
    for only in [False, True]:
        switches = {"tags": TAGS, "at_least_one": one, "stop_after_first": only}
        FORMATS[f"triggered {one} {only}"] = {"type": "triggered_tags", "triggers": ["a"], **switches}
        FORMATS[f"separated {one} {only}"] = {"type": "tags_with_separator", "separator": ",", **switches}

RULES = {f"ebnf: {name}": {"type": "grammar", "grammar": source} for name, source in EBNF.items()}
RULES |= {
    f"lark: {name}": {"type": "grammar", "syntax": "lark", "grammar": source} for name, source in LARK.items()
}
RULES |= {f"tag: {name}": rule for name, rule in FORMATS.items()}
