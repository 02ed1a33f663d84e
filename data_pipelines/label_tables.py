"""Tables that give each image file its label, as Hugging Face, Kaggle and Tiny ImageNet have."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from unicodedata import normalize

from . import photos, split_names, tables
from .dataset import DataError

# Headings in order of preference, in lower case and without spaces or underscores.
_FILE = (
    "filename", "filepath", "file", "path", "imagepath", "imagename", "image", "img", "filenames",
    "filepaths", "imageid", "idcode", "id", "name",
)  # fmt: skip
_LABEL = ("label", "labels", "classname", "class", "category", "species", "breed", "target")
_SPLIT = ("split", "set", "subset", "dataset")
_LINES_ABOVE_HEADINGS = 5


class Entry(NamedTuple):
    label: str
    split: str  # Its name, such as "train" or "val".
    table: Path


class _Row(NamedTuple):
    file: str
    label: str
    split: str = ""


def read(root: Path) -> dict[Path, Entry]:
    """The photos under `root` that a table in it, or in a split's folder, gives a label."""
    folders = [root, *(f for f in photos.subfolders(root) if split_names.kind(f.name))]
    found = [(file, _rows(file)) for folder in folders for file in found_in(folder)]
    entries: dict[Path, Entry] = {}
    for table, rows in found:
        for file, row in _located(table, rows):
            names = row.split, table.stem, *file.relative_to(root).parts[:-1]
            split = next(filter(split_names.kind, names), "train")
            earlier = entries.setdefault(file, Entry(row.label, split, table))
            if earlier.label != row.label:
                raise DataError(
                    f"{table} gives {row.file} the label {row.label!r}, but it also has "
                    f"{earlier.label!r} in {earlier.table.name}. An image can have only one."
                )
    return entries


def found_in(folder: Path) -> list[Path]:
    """The files in a folder that may be such tables."""

    def wanted(file: Path) -> bool:
        name, suffix = file.stem.lower(), file.suffix.lower()
        if suffix == ".txt":
            return bool(re.search("annotation|label", name) or split_names.is_plain(file.stem))
        # Kaggle's sample submission has made-up labels for the test images.
        return suffix in (".csv", ".tsv", ".jsonl") and "submission" not in name

    return [entry for entry in photos.entries(folder) if wanted(entry) and entry.is_file()]


def _rows(table: Path) -> list[_Row]:
    """Empty if the table is about something else."""
    lines = _cells(table)
    for number, line in enumerate(lines[:_LINES_ABOVE_HEADINGS]):
        headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in line]
        file, label, split = (
            next((headings.index(name) for name in names if name in headings), None)
            for names in (_FILE, _LABEL, _SPLIT)
        )
        if len(line) > 1 and PurePosixPath(line[0]).suffix.lower() in photos.SUFFIXES:
            # Without headings, the label is second. Tiny ImageNet has a box after it.
            headless = number == 0 and (len(line) == 2 or table.suffix.lower() == ".txt")
            return _columns(lines, 0, 1) if headless else []
        if file is not None and label is None and len(line) == 2:
            label = None if split is not None else 1 - file
        if file is not None and label is not None:
            return _columns(lines[number + 1 :], file, label, *([] if split is None else [split]))
    return []


def _columns(lines: Sequence[list[str]], *places: int) -> list[_Row]:
    rows = (_Row(*(line[n] if n < len(line) else "" for n in places)) for line in lines)
    return [row for row in rows if row.file and row.label]


def _cells(table: Path) -> list[list[str]]:
    text = [line.text for line in tables.lines(table)]
    try:
        if table.suffix.lower() == ".jsonl":
            records = [dict(json.loads(line)) for line in text]
            keys = list(records[0]) if records else []
            lines = [keys, *([record.get(key) for key in keys] for record in records)]
        else:
            head = "".join(text[: _LINES_ABOVE_HEADINGS + 1])
            delimiter = max(",;\t", key=head.count) if re.search("[,;\t]", head) else " "
            lines = list(csv.reader(text, delimiter=delimiter, skipinitialspace=True))
    except (csv.Error, TypeError, ValueError) as error:
        raise DataError(f"cannot read {table} as a table ({error}). Correct it.") from error
    return [[normalize("NFC", "" if x is None else str(x).strip()) for x in line] for line in lines]


def _located(table: Path, rows: Sequence[_Row]) -> Iterator[tuple[Path, _Row]]:
    """Each row's photo. A row may give the end of its path, and may leave out the suffix."""
    by_name = defaultdict(list)
    for photo in photos.listed(table.parent, recursive=True) if rows else ():
        for name in photo.name, photo.stem:
            by_name[normalize("NFC", name)].append(photo)

    def matches(row: _Row) -> list[Path]:
        given = PurePosixPath(row.file.replace("\\", "/"))
        found = by_name.get(given.name, [])
        split = split_names.kind(row.split) or split_names.kind(table.stem) or "train"
        for fits in (
            lambda file: file.parent == table.parent / given.parent,
            lambda file: file.parent.name == given.parent.name,
            lambda file: split in map(split_names.kind, file.relative_to(table.parent).parts[:-1]),
        ):
            found = (len(found) > 1 and list(filter(fits, found))) or found
        if len(found) > 1:
            raise DataError(
                f"{table} names {row.file}, which could be {found[0]} or {found[1]}. Give each "
                "file's path from the table's folder."
            )
        return found

    located = [(matches(row), row) for row in rows]
    missing = [row.file for found, row in located if not found]
    if 0 < len(missing) < len(rows):
        raise DataError(
            f"{table} names {len(missing):,} images that are not there: {', '.join(missing[:10])}. "
            "Restore them, or remove their rows."
        )
    return ((found[0], row) for found, row in located if found)
