"""Reads the YAML at the top of a Space's README.md, as nodes that keep their lines and their spelling."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from . import Finding, files, silencing

FILE = "README.md"
_MAX_README_MB = 10
_MAX_CHARACTERS = 50_000
_MAX_DEPTH = 20
_MAX_VALUES = 10_000
_BLOCK = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_INNER_BLANKS = re.compile(r"(?<=\S)[ \t]+")
"""YAML allows a tab after a key or a value, but PyYAML does not."""
_SPACE_KEY = re.compile(r"""^[ "']{0,9}(sdk|app_file|sdk_version|colorFrom)["']? *:""", re.MULTILINE)


@dataclasses.dataclass
class FrontMatter:
    is_present: bool = False
    """Whether README.md begins with a block that describes a Space. The block may be unreadable."""
    findings: list[Finding] = dataclasses.field(default_factory=list)
    """What was wrong with the file as YAML."""
    values: dict[str, yaml.Node] = dataclasses.field(default_factory=dict)
    lines: dict[str, int] = dataclasses.field(default_factory=dict)
    """The line of each key in README.md."""
    ignores: list[silencing.Ignore] = dataclasses.field(default_factory=list)

    def text(self, key: str) -> str:
        """Return a value as it is spelled, or "" if it is unset, a list or a mapping."""
        node = self.values.get(key)
        return node.value if isinstance(node, yaml.ScalarNode) and kind_of(node) != "nothing" else ""

    def problem(self, rule: str, key: str, text: str, cure: str) -> Finding:
        return Finding("problem", text, cure, rule, FILE, self.lines.get(key, 1))


def kind_of(node: yaml.Node) -> str:
    """Name a value's type by YAML 1.2, which the Hub reads. Unlike in PyYAML, `yes` and `on` are text."""
    if not isinstance(node, yaml.ScalarNode):
        return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
    if node.style or node.tag == "tag:yaml.org,2002:str":
        return "text"
    if node.tag.endswith((":int", ":float")) and ":" not in node.value:
        return "a number"
    if node.value.lower() in ("true", "false"):
        return "true or false"
    return "nothing" if node.tag.endswith(":null") else "text"


def read(folder: Path) -> FrontMatter:
    front = FrontMatter()
    try:
        readme = files.read_text(folder, FILE, _MAX_README_MB)
        if (block := _BLOCK.match(readme)) and _SPACE_KEY.search(block[1]):
            front.is_present = True
            _parse(block[1], readme.count("\n", 0, block.start(1)) + 1, front)
    except files.Refused as refusal:
        front.findings.append(refusal.finding)
    return front


def _parse(text: str, first_line: int, front: FrontMatter) -> None:
    text = _INNER_BLANKS.sub(lambda blanks: " " * len(blanks[0]), text)
    try:
        _check_size(text, first_line)
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # An escape such as \UFFFFFFFF overflows.
        mark, reason = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        front.findings.append(_not_yaml(reason, first_line + (mark.line if mark else 0)))
        return
    if not isinstance(root, yaml.MappingNode):
        front.findings.append(_not_yaml("it does not hold `key: value` lines", first_line))
        return
    for key, value in root.value:
        if isinstance(key, yaml.ScalarNode):
            _add(front, key.value, value, first_line + key.start_mark.line)
    starts = [first_line + key.start_mark.line for key, _ in root.value]
    ends = [first_line + _last_line(value) for _, value in root.value]
    units = [range(start, max(start, end) + 1) for start, end in zip(starts, ends, strict=True)]
    front.ignores += silencing.from_comments(FILE, _comments(text, first_line), units)


def _add(front: FrontMatter, key: str, value: yaml.Node, line: int) -> None:
    if key in front.values:
        text = f"{files.shorten(key)} is set twice, so the Hub refuses the upload."
        cure = f"Remove this line, or line {front.lines[key]}."
        front.findings.append(Finding("problem", text, cure, "front-matter-syntax", FILE, line))
    front.values[key], front.lines[key] = value, line


def _not_yaml(reason: str, line: int) -> Finding:
    reason = files.shorten(" ".join(reason.split()))
    text = f"The README's front matter is not YAML, so the Hub refuses the upload: {reason}."
    cure = "Write `key: value`, indent with spaces, and quote values that hold a colon."
    return Finding("problem", text, cure, "front-matter-syntax", FILE, line)


def _check_size(text: str, first_line: int) -> None:
    """Refuse YAML that is too long or too deep, or whose aliases stand for too many values."""

    def refuse(reason: str, line: int) -> files.Refused:
        return files.Refused(FILE, f"has front matter {reason}", "Simplify it.", first_line + line)

    if len(text) > _MAX_CHARACTERS:
        raise refuse(f"of over {_MAX_CHARACTERS:,} characters", 0)
    count, sizes, opened = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    events: Iterator[Any] = yaml.parse(text, yaml.SafeLoader)
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = _MAX_VALUES  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_before = opened.pop()
            sizes[anchor] = count - count_before
        if isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.NodeEvent):
            count += 1
        if len(opened) > _MAX_DEPTH:
            raise refuse(f"that is nested over {_MAX_DEPTH} levels deep", event.start_mark.line)
        if count > _MAX_VALUES:
            raise refuse(f"of over {_MAX_VALUES:,} values, with its aliases expanded", event.start_mark.line)


def _last_line(node: yaml.Node) -> int:
    """Return the last line that holds part of a value. A block's own end mark lies at the next key."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style and node.value:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.line - (node.end_mark.column == 0))


def _comments(text: str, first_line: int) -> Iterator[tuple[int, str]]:
    """Yield each comment with its line. The scanner drops comments, so they are what lies between tokens."""
    index, line = 0, first_line
    tokens: Iterator[Any] = yaml.scan(text, yaml.SafeLoader)
    for token in tokens:
        yield from enumerate(text[index : token.start_mark.index].split("\n"), line)
        if token.end_mark.index > index:
            index, line = token.end_mark.index, first_line + token.end_mark.line
