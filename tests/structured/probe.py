"""Runs grammar_probe."""

import json
import subprocess

from support.command import helper_program
from support.tokenizer import TURN_END

ENDERS = [*b'"]},:0123456789abc', TURN_END]


class Probe:
    def __init__(self, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([helper_program("grammar_probe"), folder], text=True, **pipes)

    def ask(self, rule, texts=(), samples=0):
        question = {"rule": rule, "texts": list(texts), "samples": samples, "favoured": ENDERS}
        print(json.dumps(question), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, f"the probe ended at {json.dumps(rule)}"
        return json.loads(line)

    def accepted(self, rule, texts):
        """Those of the texts that the rule allows."""
        answer = self.ask(rule, texts)
        assert "refusal" not in answer, answer
        return [text for text, accepted in zip(texts, answer["accepted"], strict=True) if accepted]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert self.process.returncode == 0


def schema_rule(schema, **more):
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 1, **more}
