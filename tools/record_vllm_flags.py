"""Lists the flags of `vllm serve` in tests/cli/vllm_flags.txt, from vLLM's source and without importing it.

    pip download --no-deps vllm && unzip -d wheel vllm-*.whl
    .venv/bin/python tools/record_vllm_flags.py wheel/vllm

A line has a flag's kind (switch, value or values), and then its spellings.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

RECORDED = Path(__file__).resolve().parents[1] / "tests" / "cli" / "vllm_flags.txt"


def fields_of(trees: list[ast.Module]) -> dict[str, dict[str, str]]:
    """The annotations of each class's fields."""
    return {
        node.name: {
            ast.unparse(field.target): ast.unparse(field.annotation)
            for field in node.body
            if isinstance(field, ast.AnnAssign)
        }
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    }


def kind_of(annotation: str) -> str:
    """vLLM derives a flag's form from its field's type."""
    types = annotation.removeprefix("SkipValidation[").split(" | ")
    if "bool" in types:
        return "switch"
    return "values" if any(t.startswith(("list[", "set[", "tuple[")) for t in types) else "value"


def added_flags(tree: ast.Module, fields: dict[str, str]) -> Iterator[tuple[str, list[str]]]:
    for call in ast.walk(tree):
        if not isinstance(call, ast.Call) or not ast.unparse(call.func).endswith(".add_argument"):
            continue
        spellings = [str(word.value) for word in call.args if isinstance(word, ast.Constant)]
        if not spellings or not spellings[0].startswith("--"):
            continue
        options = {option.arg: ast.unparse(option.value) for option in call.keywords}
        field = options[None].split("'")[1] if "'" in options.get(None, "") else ""
        is_switch = "store_true" in options.get("action", "") or "Boolean" in options.get("action", "")
        yield "switch" if is_switch else kind_of(fields.get(field, "")), spellings


def read_flags(package: Path) -> dict[str, str]:
    engine = ast.parse((package / "engine" / "arg_utils.py").read_text())
    front = ast.parse((package / "entrypoints" / "common" / "cli_args.py").read_text())
    configs = fields_of([ast.parse(path.read_text()) for path in sorted((package / "config").glob("*.py"))])
    own = fields_of([engine, front])
    fields = {name: annotation for config in configs.values() for name, annotation in config.items()}
    fields |= own["EngineArgs"]
    flags = [*added_flags(engine, fields), *added_flags(front, {})]
    for name, annotation in (own["BaseFrontendArgs"] | own["FrontendArgs"]).items():
        flags.append((kind_of(annotation), ["--" + name.replace("_", "-")]))
    return {spellings[0]: " ".join([kind, *spellings]) for kind, spellings in flags}


if __name__ == "__main__":
    RECORDED.write_text("".join(f"{line}\n" for _, line in sorted(read_flags(Path(sys.argv[1])).items())))
