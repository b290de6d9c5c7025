"""Where a user's texts are in their own files, so that an error can point there."""

import linecache
import os
import re
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

# A file and the line on which a text starts. It is plain, since it is pickled with a user's class.
Origin = tuple[str, int]


def find_origin(frame: FrameType, attribute: str, text: str) -> Origin | None:
    """Of a class's attribute, given the frame that is running the class statement."""
    file = frame.f_code.co_filename
    if not os.path.exists(file):  # A notebook's cell has a made-up name, which would not help.
        return None
    lines = linecache.getlines(file, frame.f_globals)
    offset, first = next(
        ((i, s.strip()) for i, s in enumerate(text.split("\n")) if s.strip()), (0, "")
    )
    assignment, reached = re.compile(rf"\s*{attribute}\s*[:=]"), False
    for number in range(frame.f_lineno, len(lines) + 1):
        reached = reached or bool(assignment.match(lines[number - 1]))
        if reached and first in lines[number - 1]:
            return file, number - offset
    return None


class Texts(NamedTuple):
    """A class's C++, by the attribute that holds it. The compiler knows each by that name."""

    owner: str
    parts: Mapping[str, str]
    origins: Mapping[str, Origin | None]

    def place(self, part: str, line: int) -> str:
        if origin := self.origins.get(part):
            return f"{origin[0]}:{origin[1] + line - 1}"
        return f"line {line} of {self.owner}.{part}"

    def line(self, part: str, line: int) -> str:
        lines = self.parts[part].split("\n")
        return lines[min(line, len(lines)) - 1].strip()

    def _quoted(self, match: re.Match[str], message: str | None = None) -> str:
        part, line = match[1], int(match[2])
        return f"{self.place(part, line)}: {message or match[3]}\n    {self.line(part, line)}"

    def explain(self, log: str, target: str) -> str:
        """A compiler's messages, with the user's own lines in place of our names for them."""
        # GCC and Clang write body:3:5:, and NVRTC body(3):
        where = re.compile(rf"^({'|'.join(self.parts)})[:(](\d+)(?::\d+|\))?: *(.*)", re.MULTILINE)
        parts = [f"{self.owner}: its C++ does not compile for the {target}."]
        if error := re.search(r"^.*?\b(error\b.*)", log, re.MULTILINE):
            # An error inside our headers is put at the nearest line of the user's that led to it.
            lines = sorted(
                where.finditer(log), key=lambda match: abs(match.start() - error.start())
            )
            parts.append(self._quoted(lines[0], error[1]) if lines else error[1])
        return "\n".join(
            [*parts, "", "The compiler's messages:", where.sub(self._quoted, log).strip()]
        )
