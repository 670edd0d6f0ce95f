"""The names of a model's classes, and which output a name stands for."""

import itertools
import json
import numbers
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from polypath_specs import InputError, read_text
from polypath_specs.files import FilePath

_NUMBER = re.compile(r"[0-9]{1,9}")
_SYNSET = r"n[0-9]{8}"  # a WordNet id, by which ImageNet calls its folders
_SYNSET_FIRST = re.compile(rf"({_SYNSET})[\s,;:]+(.+)")
# Such as `0 cat`, `0,cat` or `0: 'cat'`. ImageNet's own kit has the id before the number.
_NUMBER_FIRST = re.compile(
    rf"(?P<synset>{_SYNSET}\s+)?[\"']?(?P<number>[0-9]{{1,9}})(\.0)?[\"']?"
    r"(\s*[,;:]\s*|[.)]?\s+)(?P<name>\S.*)"
)
_NUMBER_LAST = re.compile(r"(?P<name>.*[^\s,;:])( ?[,;:]\s*|\t)(?P<number>[0-9]{1,9})")
_LONGEST_LINE = 1000  # no name is longer, so the file is something else


class ClassNames:
    """One entry for each output, such as `cat` or `n01440764 tench, Tinca tinca`."""

    def __init__(self, source: str, entries: Sequence[str]) -> None:
        self.source = source
        self._exact: dict[str, set[int]] = defaultdict(set)
        self._loose: dict[str, set[int]] = defaultdict(set)
        full_names, short_names = [], []
        for number, entry in enumerate(entries):
            match = _SYNSET_FIRST.fullmatch(entry)
            synset, name = (match[1], _unquoted(match[2])) if match else ("", entry)
            synonyms = name.split(", ")
            for spelling in (entry, synset, name, synonyms[0]):
                self._exact[spelling].add(number)
            for spelling in (entry, synset, name, f"{synset} {synonyms[0]}", *synonyms):
                self._loose[_loosely(spelling)].add(number)
            full_names.append(name)
            short_names.append(synonyms[0])
        self._exact.pop("", None)
        self._loose.pop("", None)
        # What results show. No two are the same, although ImageNet has two classes called crane.
        names = _told_apart(short_names, full_names)
        self.shown = tuple(_told_apart(names, [f"{name} ({k})" for k, name in enumerate(names)]))
        for number, name in enumerate(self.shown):
            self._exact.setdefault(name, {number})
        self._is_renumbered = any(
            _NUMBER.fullmatch(name) and int(name) != number for number, name in enumerate(names)
        )

    def __contains__(self, name: str) -> bool:
        return bool(self._called(name))

    def number_of(self, label: str) -> int:
        """From a class's name or its number. Raises ValueError if it is neither, or ambiguous."""
        if not _NUMBER.fullmatch(label):
            return self._number_of_name(label)
        number = int(label)
        if not self._is_renumbered or self._called(label) in ([], [number]):
            return number
        if number < len(self.shown):
            cause = f"{label} may be a class's number, or another's name in {self.source}"
            raise ValueError(f"{cause}; give the labels as an array of class numbers")
        return self._number_of_name(label)

    def number_of_folder(self, folder: str) -> int:
        """As `number_of`, but if classes are called 1, 10, 2 and so on, it is after the folders."""
        return self._number_of_name(folder) if self._is_renumbered else self.number_of(folder)

    def _called(self, name: str) -> list[int]:
        return sorted(self._exact.get(name) or self._loose.get(_loosely(name), set()))

    def _number_of_name(self, name: str) -> int:
        called = self._called(name)
        if len(called) == 1:
            return called[0]
        if called:
            cause = f"{name!r} may be class {called[0]} or {called[1]} of {self.source}"
            raise ValueError(f"{cause}; call it by its number")
        import difflib

        cause = f"{self.source} has no class called {name[:40]!r}"
        if close := difflib.get_close_matches(name, self.shown, 1):
            cause += f"; the nearest is {close[0]!r}"
        elif re.fullmatch(_SYNSET, name):
            cause += "; give a list with WordNet ids, in lines such as 'n01440764 tench'"
        raise ValueError(cause)


Classes = FilePath | Sequence[str] | Mapping[Any, Any] | ClassNames


def read_classes(given: Classes) -> ClassNames:
    """From a text or JSON file, or from a list or dict such as the JSON file would hold."""
    if isinstance(given, ClassNames):
        return given
    source = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if source is None:
        entries = _from_collection("classes", given)
    elif source.lower().removesuffix(".gz").endswith(".json"):
        entries = _from_collection(source, _read_json(source))
    else:
        entries = _from_lines(source)
    if not entries:
        raise InputError(source or "classes", "it holds no class name")
    return ClassNames(source or "classes", entries)


def _read_json(path: str) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(path, f"not JSON: {error.msg}", error.lineno) from None
    except (RecursionError, ValueError):
        raise InputError(path, "it is nested too deeply, or has too long a number") from None


def _from_collection(source: str, given: Any) -> list[str]:
    if isinstance(given, Mapping) and isinstance(given.get("id2label"), Mapping):
        given = given["id2label"]  # a Hugging Face model's config.json
    if isinstance(given, list | tuple | np.ndarray):
        return [_entry(source, name) for name in given]
    if isinstance(given, Mapping):
        if all(isinstance(value, numbers.Integral) for value in given.values()):
            return _by_number(source, [(int(k), str(name)) for name, k in given.items()])
        if all(_NUMBER.fullmatch(str(key)) for key in given):
            return _by_number(source, [(int(k), _entry(source, name)) for k, name in given.items()])
    expected = 'a list of names, or names with class numbers, as in {"0": "cat"} or {"cat": 0}'
    raise InputError(source, f"expected {expected}")


def _entry(source: str, given: Any) -> str:
    """A name, or a WordNet id and a name as in Keras's index."""
    if isinstance(given, str) and given.strip():
        return given.strip()
    is_pair = isinstance(given, list | tuple) and len(given) == 2
    if is_pair and re.fullmatch(_SYNSET, str(given[0])) and isinstance(given[1], str):
        return " ".join(given).strip()
    raise InputError(source, f"expected a class name, not {repr(given)[:40]}")


def _from_lines(path: str) -> list[str]:
    lines = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if len(line) > _LONGEST_LINE:
            raise InputError(path, "the line is too long; expected one class name a line", number)
        # A spreadsheet leaves separators at the ends.
        if (text := line.replace("\xa0", " ").strip().strip(",;\t ")) and not text.startswith("# "):
            lines.append(text)
    if lines and lines[0][0] + lines[-1][-1] in ("{}", "[]"):  # as Python prints a dict or a list
        lines[0] = lines[0][1:].strip()
        lines[-1] = lines[-1][:-1].strip()
        lines = [line for line in lines if line]
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        if numbered := _numbered(lines, pattern):
            return _by_number(path, numbered)
    return [_unquoted(line) for line in lines]


def _numbered(lines: list[str], pattern: re.Pattern[str]) -> list[tuple[int, str]]:
    """Each line's number and entry, if all have one, apart from any titles and a header."""
    matches = list(itertools.dropwhile(lambda match: not match, map(pattern.fullmatch, lines)))
    if 2 * len(matches) <= len(lines):  # then it is only some names that have a number in them
        return []
    numbered = []
    for match in matches:
        if not match:
            return []
        synset = match.groupdict().get("synset") or ""
        numbered.append((int(match["number"]), synset + _unquoted(match["name"])))
    return numbered


def _by_number(source: str, numbered: Iterable[tuple[int, str]]) -> list[str]:
    ordered = sorted(numbered)
    for expected, (number, _) in enumerate(ordered):
        if number != expected:
            cause = f"no class {expected}" if number > expected else f"a class {number} too many"
            fix = "number them from 0 as the model's outputs are, or list them in a JSON file"
            raise InputError(source, f"it numbers its classes, but has {cause}; {fix}")
    return [name for _, name in ordered]


def _unquoted(text: str) -> str:
    is_quoted = len(text) > 2 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].strip() if is_quoted else text


def _loosely(name: str) -> str:
    """The same for `Great_white-shark` and `great white shark`, and for macOS's accents."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"(?<=\w)[-_](?=\w)|\s+", " ", plain).strip()


def _told_apart(names: list[str], longer: list[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else other for name, other in zip(names, longer, strict=True)]
