"""Parses the app's files, within limits that keep any input from exhausting time, memory or the stack."""

from __future__ import annotations

import ast
import codecs
import importlib.util
import io
import re
import symtable
import sys
import time
import tokenize
import warnings
from dataclasses import dataclass
from pathlib import Path

from ....config import small_files
from .. import Finding

_MAX_FILE_BYTES = 500_000
_MAX_DEPTH = 300
MAX_FILES = 500
MAX_TOTAL_BYTES = 4_000_000
MAX_TOTAL_NODES = 400_000
_MAX_CPU_S = 3
INSTALL_THEM = "If you copied libraries into the Space, install them from requirements.txt instead."
_MOVE_THE_DATA = "Move its data to a file of another kind."
_MAX_BRACES = 10_000
_MAX_IMPORT_DOTS = 1000
_SLOW_ENCODINGS = ("punycode", "idna")
_NEWEST_SPACE_PYTHON = (3, 12)
_NEWER_SYNTAX = re.compile(
    r"""\b(r?f|fr)['"]|^\s*type \w|except\s*\*|\b(def|class) \w+\[|(\[|:|, )\s?\*""", re.IGNORECASE
)
"""Matches a line that Python 3.12 may be able to parse though an older one cannot."""


@dataclass(frozen=True, eq=False)
class Module:
    """One of the app's own files."""

    file: str
    """The path from the Space's folder, with forward slashes."""
    source: str
    tree: ast.Module


class Parser:
    """Parses files until their total size reaches the limits. `findings` names each file that it left out."""

    def __init__(self, folder: Path) -> None:
        self.findings: list[Finding] = []
        self._folder = folder
        self._files = self._bytes = self._nodes = 0
        self._is_full = False
        self._deadline = time.thread_time() + _MAX_CPU_S

    def parse(self, file: str) -> Module | None:
        if not self._has_room(file):
            return None
        try:
            data = small_files.read_bytes(self._folder / file, _MAX_FILE_BYTES)
            self._bytes += len(data)
            source = _decode(data)
            return Module(file, source, self._parse(source))
        except small_files.TooLarge:
            self._skip(file, f"is over {_MAX_FILE_BYTES:,} bytes", _MOVE_THE_DATA)
        except _TooSlow as error:
            self._skip(file, str(error), _MOVE_THE_DATA)
        except (RecursionError, MemoryError):
            self._skip(file, f"nests over {_MAX_DEPTH} levels deep", "Split its longest expression.")
        except OSError as error:
            self._skip(
                file, f"cannot be opened ({error.strerror})", "Make it a regular file that you can read."
            )
        except (SyntaxError, ValueError, LookupError) as error:
            self.findings.append(_syntax_finding(file, error))
        return None

    def _has_room(self, file: str) -> bool:
        used = {
            f"{MAX_FILES} files": self._files >= MAX_FILES,
            f"{MAX_TOTAL_BYTES:,} bytes": self._bytes > MAX_TOTAL_BYTES,
            f"{MAX_TOTAL_NODES:,} syntax nodes": self._nodes > MAX_TOTAL_NODES,
            f"{_MAX_CPU_S} s of parsing": time.thread_time() > self._deadline,
        }
        if not self._is_full and (limit := next((name for name, is_used in used.items() if is_used), None)):
            self._is_full = True
            text = f"The app is over the limit of {limit}, so {file} and later files were not checked."
            self.findings.append(Finding("note", text, INSTALL_THEM, "code-not-checked", file))
        self._files += 1
        return not self._is_full

    def _parse(self, source: str) -> ast.Module:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if sys.version_info < (3, 11):  # There, very deep code crashes `ast.parse` but not `symtable`.
                symtable.symtable(source, "<app>", "exec")
            tree = ast.parse(source)
        level: list[ast.AST] = [tree]
        for _ in range(_MAX_DEPTH):
            self._nodes += len(level)
            if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
                return tree
        raise RecursionError

    def _skip(self, file: str, reason: str, cure: str) -> None:
        text = f"{file} {reason}, so its code was not checked."
        self.findings.append(Finding("warning", text, cure, "code-not-checked", file))


def dotted_name(node: ast.expr) -> str:
    """Return a short name for what an expression refers to, such as "self.history"."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name):
            return f"{dotted_name(owner)}.{name}"[-80:]
        case ast.Subscript(owner) | ast.Call(owner):
            return dotted_name(owner)
    return ""


class _TooSlow(Exception):
    """Parsing a file would take too long. The message continues a sentence that begins with its name."""


def _decode(data: bytes) -> str:
    """Return the text of a file, unless it has something on which Python's parser takes quadratic time."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    if codecs.lookup(encoding).name in _SLOW_ENCODINGS:
        raise _TooSlow(f"has the encoding {encoding}")
    source = importlib.util.decode_source(data)
    if source.count("{") > _MAX_BRACES:
        raise _TooSlow(f"has over {_MAX_BRACES:,} opening braces")
    lines = source.replace("\\\n", "").split("\n")
    if any(line.count(".") > _MAX_IMPORT_DOTS and re.search(r"\bimport\b", line) for line in lines):
        raise RecursionError
    return source


def _syntax_finding(file: str, error: Exception) -> Finding:
    line, reason = getattr(error, "lineno", None) or None, getattr(error, "msg", None) or str(error)
    code = (getattr(error, "text", None) or "")[:1000]
    is_old = sys.version_info < _NEWEST_SPACE_PYTHON
    if is_old and ("f-string" in reason or _NEWER_SYNTAX.search(code)):
        python = "{}.{}".format(*sys.version_info)
        text = f"Python {python} cannot parse {file} ({reason}), so its code was not checked."
        cure = "If the Space has a newer Python, run doctor with that version. Otherwise, fix the line."
        return Finding("note", text, cure, "code-not-checked", file, line)
    text = f"{file} is not valid Python ({reason}), so importing it fails."
    return Finding("problem", text, "Fix the line, and save the file as UTF-8.", "syntax-error", file, line)
