"""Reads a tau-Argus hierarchy: a code a line, depth first, with a lead string for each level below the first."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import InputError

_MAX_DEPTH = 32
_LEAD_CHARACTERS = r"[-.#*+<>_~|=$%&!:;/\\^]+"


class _Node(NamedTuple):
    code: str
    line_number: int


def read_hrc(
    path: Path, encoding: str = "utf-8", *, lead_string: str | None = None, unique_within_parent: bool = False
) -> list[tuple[str, ...]]:
    """Return the codes from the top down to each leaf. A shallow leaf is repeated at the levels below it.

    `lead_string` is tau-Argus's HIERLEADSTRING, by default that of the first line below the top level.
    `unique_within_parent` permits one code under several parents.
    """
    try:
        lines = path.read_text(encoding).removeprefix("\ufeff").rstrip("\x1a").splitlines()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: is not {encoding} text. Save it as UTF-8") from None
    numbered_lines = {number: line.rstrip() for number, line in enumerate(lines, 1) if line.strip()}
    if not numbered_lines:
        raise InputError(f"{path}: lists no code")
    lead_string = lead_string or _find_lead_string(list(numbered_lines.values()))
    lead_pattern = re.compile(rf"(?:{'' if lead_string.isspace() else r'\s*'}{re.escape(lead_string)})*")
    branches: list[tuple[_Node, ...]] = []
    first_lines: dict[str, int] = {}
    for number, line in numbered_lines.items():
        # tau-Argus right-aligns codes, and treats the padded "  1" and "1" as different codes.
        padded_code, ancestors = lead_pattern.sub("", line, count=1), branches[-1] if branches else ()
        code, depth = padded_code.strip(), line.removesuffix(padded_code).count(lead_string)
        if not code or depth > min(len(ancestors), _MAX_DEPTH - 1):
            raise InputError(
                f"{path}, line {number}: needs a code, at most one {lead_string!r} more than the line before, and "
                f'fewer than {_MAX_DEPTH} in all. If another string marks depth, name it, as in lead_string = "@"'
            )
        repeats_parent = depth > 0 and ancestors[depth - 1].code == code
        if first_lines.setdefault(padded_code, number) != number and not (repeats_parent or unique_within_parent):
            raise _create_duplicate_error(path, _Node(code, number), first_lines[padded_code])
        if branches and depth == len(ancestors):
            branches.pop()
        branches.append((*ancestors[:depth], _Node(code, number)))
    level_count = max(map(len, branches))
    branches = [branch + branch[-1:] * (level_count - len(branch)) for branch in branches]
    for depth in range(level_count):
        line_of_code: dict[tuple[_Node | None, str], int] = {}
        for branch in branches:
            node, scope = branch[depth], branch[depth - 1] if unique_within_parent and depth else None
            if (first_line := line_of_code.setdefault((scope, node.code), node.line_number)) != node.line_number:
                raise _create_duplicate_error(path, node, first_line)
    return [tuple(node.code for node in branch) for branch in branches]


def _find_lead_string(lines: Sequence[str]) -> str:
    """Infer the lead string. The first line is at the top level, so the first marked line has exactly one."""
    if any(line.lstrip().startswith("@") for line in lines):
        return "@"
    marked_lines = [line for line in lines[1:] if re.fullmatch(rf"{_LEAD_CHARACTERS}+.+", line)]
    # A list without levels can have a few codes such as -9 or <5.
    are_signed_numbers = all(re.match(r"[-+<>]=?\d", line) for line in marked_lines)
    if marked_lines and not (are_signed_numbers and 2 * len(marked_lines) < len(lines)):
        prefix = re.findall(_LEAD_CHARACTERS, marked_lines[0])[0]
        if not lines[0].startswith(prefix[0]):
            return str(prefix)
    indents = [line.removesuffix(line.lstrip()) for line in lines]
    is_right_aligned = len(set(map(len, lines))) == 1 and "\t" not in "".join(indents)
    return "@" if indents[0] or is_right_aligned else min(filter(None, indents), key=len, default="@")


def _create_duplicate_error(path: Path, node: _Node, first_line: int) -> InputError:
    return InputError(f"{path}, line {node.line_number}: {node.code!r} is on line {first_line} too. List it once")
