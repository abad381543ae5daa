"""The manual's links, its line for each machine, and the messages that it quotes."""

import json
import re
import shlex
import subprocess

import pytest
from support import full_size
from support.server import BINARY, ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
CONFIGS = {
    "GLM-4.7-Flash-4bit": full_size.flash,
    "Qwen3.8-27B-4bit": full_size.qwen_27b,
    "Command-A-4bit": full_size.command_a,
    "GLM-5.3-Flash-NVFP4": full_size.glm5,
    "GLM-4.7-Int4-Int8": full_size.glm_mix,
}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def table(page, heading):
    """The cells of each row under a heading."""
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n#")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]
    assert rows
    return rows


def sources(*folders):
    files = (file for folder in folders for file in (ROOT / folder).rglob("*"))
    return [file for file in files if file.suffix in (".c", ".h", ".cu", ".cuh", ".py", ".cmake")]


def test_links_and_anchors_resolve():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    ]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert links and broken == []


def test_the_code_names_only_pages_that_exist():
    files = [ROOT / "Dockerfile", *sources("src", "tests", "bench", "tools", "scripts", "cmake")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize(("machine", "command", "context"), table("models.md", "A line for each machine"))
def test_each_machine_holds_its_context(tmp_path, machine, command, context):
    _, verb, model, *flags = shlex.split(command.strip("`"))
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[model]()))
    plan = ["--load-format", "dummy", "--dry-run", "--gpu", machine.split(",")[0]]
    run = subprocess.run([BINARY, verb, tmp_path, *flags, *plan], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert int(re.search(r"(\d+) tokens in a sequence", run.stderr)[1]) >= int(context.replace(",", ""))


def test_quoted_failures_are_real_messages():
    code = re.sub(r'"\s+"', "", "".join(file.read_text() for file in sources("src")))
    rows = table("getting-started.md", "When start-up fails")
    quotes = [quote for message, _ in rows for quote in re.findall(r"`(.*?)`", message)]
    assert quotes and [quote for quote in quotes if quote not in code] == []
