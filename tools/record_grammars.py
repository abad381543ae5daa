"""Records which texts xgrammar allows for each grammar of tests/structured/samples.py.

    pip install xgrammar==0.2.9 && PYTHONPATH=tests python tools/record_grammars.py

The texts are xgrammar's own random outputs, and those with one character changed.
"""

import json
from pathlib import Path
from random import Random

import xgrammar
from structured.samples import RULES

RECORD = Path(__file__).parent.parent / "tests" / "structured" / "recorded.json"
ALPHABET = [*map(chr, range(32, 127)), *"\n\té中😀丁"]
END = len(ALPHABET)
SAMPLES, LONGEST = 12, 24


def sample(grammar: xgrammar.CompiledGrammar, random: Random) -> str:
    """It favours the characters that the grammars are made of."""
    matcher = xgrammar.GrammarMatcher(grammar)
    mask = xgrammar.allocate_token_bitmask(1, END + 1)
    text = ""
    while len(text) < LONGEST:
        matcher.fill_next_token_bitmask(mask)
        words = mask[0].tolist()
        allowed = [token for token in range(END + 1) if words[token // 32] >> token % 32 & 1]
        weights = [6 if token == END or ALPHABET[token] in 'abc012")]>' else 1 for token in allowed]
        token = random.choices(allowed, weights)[0] if allowed else END
        if token == END:
            break
        matcher.accept_token(token)
        text += ALPHABET[token]
    return text


def changed(text: str, random: Random) -> str:
    at = random.randint(0, len(text))
    return text[:at] + random.choice(["", *text, *"abc1 "]) + text[at + random.randint(0, 1) :]


def allows(grammar: xgrammar.CompiledGrammar, text: str) -> bool:
    matcher = xgrammar.GrammarMatcher(grammar)
    return bool(matcher.accept_string(text) and matcher.accept_token(END) and matcher.is_terminated())


def main() -> None:
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([*ALPHABET, "\x01end"], stop_token_ids=[END]))
    lines = []
    for name, rule in RULES.items():
        grammar = compiler.compile_structural_tag(json.dumps({"type": "structural_tag", "format": rule}))
        random = Random(name)
        texts = [sample(grammar, random) for _ in range(SAMPLES)]
        texts += [changed(text, random) for text in texts * 2]
        lines.append(f"{json.dumps(name)}: {json.dumps({text: allows(grammar, text) for text in texts})}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
