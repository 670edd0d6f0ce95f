"""Text to nested lists.

Nearly all of a large query is declarations and bounds such as `(<= X_0 0.5)`. One regular
expression takes whole runs of them, which are then converted in bulk and never become lists.
"""

import re
from dataclasses import dataclass, field

from polypath_specs.files import InputError

MAX_DEPTH = 200

_NAME = r"[A-Za-z]\w*+(?:\[[\d,]++\])?+"
_BOUND = rf"\((?:[<>]=?+|==?+) ++{_NAME} ++[-+]?+[.\d][-+.\deE]*+ *+\)\s*+"
_STRUCTURE = (
    rf"(?P<asserts>(?:\(assert\s*+{_BOUND}\)\s*+)++)"
    rf"|(?P<conjunction>\(and\s*+(?P<inner>(?:{_BOUND})++)\)\s*+)"
    rf"|(?P<bound>{_BOUND})"
    r"|(?P<constants>(?:\(declare-const\s++[XY]_\d++\s++Real\)\s*+)++)"
    r"|(?P<open>\()|(?P<close>\))"
)
_STRING = r'"[^"\n]*+"'
_RELATION = r"[<>!=]=|[<>=]"
# In 1.0, spaces end a word. Only an operator may do without, where nothing else could be meant.
_WORD_1 = rf"{_STRING}|(?<=\()(?:{_RELATION}|[-+*/](?=[A-Za-z]))|[^\s()]++"
# The grammar of 2.0 needs no spaces at all, and allows them before and within an index.
_WORD_2 = (
    rf"{_STRING}|<[\d.]++>|{_RELATION}|[*/]|(?<=\()\+|[-+](?![.\d])"
    r"|declare-(?:network|input|hidden|output)|equal-to|isomorphic-to|vnnlib-version"
    r"|[A-Za-z]\w*+(?:-[A-Za-z]++)*+(?:\s*+\[[^\[\]()]*+\])?+"
    r"|[-+]?+\d++\.\d++(?![eE][-+]?\d)(?=[A-Za-z-])|[^\s()]++"
)
_COMMENT = re.compile(r";[^\r\n]*+")
_STRING_OR_COMMENT = re.compile(r'("[^"\n]*+")|;[^\r\n]*+')


class Expression(list["Item"]):
    """A bracketed list that knows where in the text it starts."""

    __slots__ = ("position",)
    position: int


Item = str | range | Expression  # a range numbers bounds, which all hold together


@dataclass
class Scan:
    source: str
    text: str  # without comments, but with all its lines
    statements: list[Expression] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)  # names from runs of `declare-const`
    bound_runs: list[str] = field(default_factory=list)  # the text of the bounds, in order

    def error(self, message: str, where: Expression | int | str) -> InputError:
        """An error at an expression, at a position, or at the first use of a word."""
        if isinstance(where, str):
            found = re.search(rf"(?<![^\s(]){re.escape(where)}(?![^\s)])", self.text)
            where = found.start() if found else 0
        position = where if isinstance(where, int) else where.position
        return InputError(self.source, message, self.text.count("\n", 0, position) + 1)


def _expression(position: int, *items: Item) -> Expression:
    expression = Expression(items)
    expression.position = position
    return expression


def scan(text: str, source: str) -> Scan:
    if "declare-hidden" in text:  # the one place for a string, which may hold a semicolon
        text = _STRING_OR_COMMENT.sub(r"\1", text)
    else:
        text = _COMMENT.sub("", text)
    result = Scan(source, text.replace("\N{NO-BREAK SPACE}", " "))
    stack: list[Expression] = []
    count = spliced = 0
    word = _WORD_2 if "declare-network" in text else _WORD_1
    for match in re.finditer(f"{_STRUCTURE}|(?P<word>{word})", result.text, re.ASCII):
        kind, token = match.lastgroup, match.group()
        if kind == "open":
            if len(stack) - spliced == MAX_DEPTH:
                raise result.error(f"nested deeper than the limit of {MAX_DEPTH}", match.start())
            stack.append(_expression(match.start()))
        elif kind in ("asserts", "constants") and stack:
            raise result.error("this bracket is never closed", stack[0])
        elif kind == "constants":
            result.constants += token.replace("(declare-const", " ").split()[::2]
        elif kind != "asserts" and not stack:
            found = "')'" if kind == "close" else repr(token.strip()[:40])
            raise result.error(f"found {found} outside any statement", match.start())
        elif kind == "close":
            done = stack.pop()
            if stack and stack[-1] is done:
                spliced -= 1
            else:
                (stack[-1] if stack else result.statements).append(done)
        elif (
            token in ("and", "or") and not stack[-1] and len(stack) > 1 and stack[-2][:1] == [token]
        ):
            stack[-1] = stack[-2]  # generators write long lists as (or a (or b (or c ...)))
            spliced += 1
        elif kind == "word":
            stack[-1].append(token)
        else:
            run = token.replace("(assert", " ") if kind == "asserts" else match["inner"] or token
            atoms = range(count, count + run.count("("))
            count = atoms.stop
            result.bound_runs.append(run)
            if stack:
                stack[-1].append(atoms)
            else:
                result.statements.append(_expression(match.start(), "assert", atoms))
    if stack:
        raise result.error("this bracket is never closed", stack[0])
    return result
