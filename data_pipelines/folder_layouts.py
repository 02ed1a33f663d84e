"""Works out from a data set's folder which files it has, with their classes and their splits."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
from natsort import natsorted, ns

from . import label_tables, photos, split_names
from .dataset import DataError
from .label_tables import Entry

Choose = Callable[[list[str]], list[str]]


class Files(NamedTuple):
    paths: np.ndarray  # From the set's folder, as bytes, since `Path`s take ten times as much.
    labels: np.ndarray


class Layout(NamedTuple):
    """What a folder holds.

    Attributes:
        unlabelled: a test folder that was passed over because its images have no labels.
        notes: sentences on what was left out or might have been meant otherwise.
    """

    classes: list[str]
    train: Files
    test: Files | None
    unlabelled: Path | None
    notes: list[str]


def read(root: Path, choose: Choose) -> Layout:
    """`choose` gives, from all the classes' names, those to read."""
    top = photos.unwrapped(root, lambda folder: bool(label_tables.found_in(folder)))
    train_root, test_roots, notes = _splits(top)
    folders = _class_folders(train_root, *test_roots)
    try:
        table = label_tables.read(top)
    except DataError as error:
        if len(folders) < 2:
            raise
        table, notes = {}, [*notes, f"The folders gave the labels, and no table did: {error}"]
    class_of_label = _agreement(folders, table) if len(folders) > 1 else None
    if table and class_of_label is None:
        return _from_table(root, table, choose)
    if len(folders) < 2:
        raise DataError(
            f"{train_root} holds no class folders for two classes or more, and no table with the "
            "columns file_name and label. Put each class's images in a folder of its own, or add "
            "such a table."
        )

    every = sorted(folders)
    classes, test = choose(every), None
    train = _from_folders(root, folders, every, classes)
    for test_root in test_roots:
        theirs = _class_folders(test_root)
        if len(theirs) > 1 or set(theirs) & set(every):
            test = _from_folders(root, theirs, every, classes)
        elif labels := {f: e.label for f, e in table.items() if f.is_relative_to(test_root)}:
            named = {f: (class_of_label or {}).get(label, label) for f, label in labels.items()}
            test = _listed(root, named, every, classes)
        if test is not None:
            break
    unlabelled = test_roots[0] if test_roots and test is None else None
    return Layout(classes, train, test, unlabelled, notes + _doubts(train_root, folders))


def _splits(top: Path) -> tuple[Path, list[Path], list[str]]:
    """The folder of the training classes, the test folders with the best first, and notes."""
    folders = sorted(photos.subfolders(top), key=lambda folder: split_names.preference(folder.name))
    trains, tests = (
        [folder for folder in folders if split_names.kind(folder.name) == kind]
        for kind in ("train", "test")
    )
    if not trains and not tests:
        return top, [], []
    others = [f for f in folders if f not in trains + tests and photos.listed(f, recursive=True)]

    def classes(folder: Path) -> set[str]:
        return set(_class_folders(folder))

    def paired(folder: Path) -> bool:
        return len(classes(folder)) > 1 and any(classes(folder) & classes(test) for test in tests)

    trains = trains or [folder for folder in others if len(others) == 1 and paired(folder)]
    splits = [f for f in trains if paired(f)] or [
        f for f in trains if split_names.is_plain(f.name) and len(classes(f)) > 1
    ]
    if not splits:
        plain = all(split_names.is_plain(folder.name) for folder in trains + tests)
        if trains and tests and plain and not others:
            return trains[0], tests, []  # Their labels must come from a table.
        names = {folder.name for folder in others + trains}
        return top, [test for test in tests if classes(test) and classes(test) <= names], []
    train = min(splits, key=lambda folder: len(folder.name))
    others = [folder for folder in others + trains if folder != train]
    if others and not paired(train):
        if photos.listed(train):
            return top, [], []
        raise DataError(
            f"{train} could be the training split, with the classes {_some(classes(train))}, or "
            f"a class beside {_some([folder.name for folder in others])}. If it is the split, give "
            f"--dataset {train}. If it is a class, rename it, for example to {train.name}s."
        )
    left_out = f"Left out, as neither training nor test set: {_some([f.name for f in others])}."
    return train, tests, [left_out] if others else []


def _class_folders(split: Path, *apart_from: Path) -> dict[str, Path]:
    """By name. macOS spells accents in another way than keyboards do."""
    folders = photos.subfolders(split)
    if len(folders) == 1 and split_names.kind(folders[0].name):  # As in train/train/CLASS.
        folders = photos.subfolders(folders[0]) or folders
    return {normalize("NFC", f.name): f for f in folders if f not in apart_from}


def _agreement(folders: Mapping[str, Path], table: Mapping[Path, Entry]) -> dict[str, str] | None:
    """Each label's class folder, or None if the folders are not classes but mere containers."""
    names, labels = {folder: name for name, folder in folders.items()}, defaultdict(set)
    for file, entry in table.items():
        for folder in filter(names.__contains__, file.parents):
            name = names[folder]
            if entry.label in folders and entry.label != name:
                raise DataError(
                    f"{entry.table} gives {file} the label {entry.label!r}, but it lies in the "
                    f"folder of {name!r}. Correct the table or move the file."
                )
            labels[name].add(entry.label)
    if any(len(found) > 1 for found in labels.values()):
        return None
    return {label: name for name, [label] in labels.items()}


def _from_folders(
    root: Path, folders: Mapping[str, Path], every: list[str], classes: list[str]
) -> Files:
    paths, labels = [np.array([], bytes)], [np.array([], int)]
    for name, folder in folders.items():
        if name not in every:
            raise DataError(f"{folder} is not a class of the training set. Rename or remove it.")
        if name in classes:
            found = photos.listed(folder, recursive=True)
            if not found:
                raise DataError(
                    f"the class folder {folder} is empty. Give it images, or remove it."
                )
            paths.append(_relative(root, found))
            labels.append(np.full(len(found), classes.index(name)))
    return Files(np.concatenate(paths), np.concatenate(labels))


def _from_table(root: Path, table: Mapping[Path, Entry], choose: Choose) -> Layout:
    tests = [entry.split for entry in table.values() if split_names.kind(entry.split) == "test"]
    best = min(map(split_names.preference, tests), default=None)
    train = {f: e.label for f, e in table.items() if split_names.kind(e.split) == "train"}
    test = {f: e.label for f, e in table.items() if split_names.preference(e.split) == best}
    every = sorted(set(train.values()))
    if all(name.isdecimal() for name in every):
        every.sort(key=int)
    source = next(iter(table.values())).table
    for name in every:
        if twins := [other for other in every if other.casefold() == name.casefold()][1:]:
            raise DataError(f"{source} has the labels {name!r} and {twins[0]!r}. Spell them alike.")
    if not train:
        raise DataError(f"{source} labels test images only. Add the training images' labels.")
    classes = choose(every)
    unused = len(photos.listed(root, recursive=True)) - len(train) - len(test)
    notes = [
        f"Left out, as {source.name} has no training or test label for them: {unused:,} images."
    ]
    splits = _listed(root, train, every, classes), _listed(root, test, every, classes)
    return Layout(classes, splits[0], splits[1] if test else None, None, notes if unused else [])


def _listed(root: Path, labels: Mapping[Path, str], every: list[str], classes: list[str]) -> Files:
    """In the order of the files' names, so that sorting a table changes nothing."""
    for file, label in labels.items():
        if label not in every:
            raise DataError(f"{file} has the label {label!r}, which no training image has.")
    numbers = {name: number for number, name in enumerate(classes)}
    files = sorted(file for file, label in labels.items() if label in numbers)
    files = natsorted(files, alg=ns.PATH | ns.IGNORECASE)
    return Files(_relative(root, files), np.array([numbers[labels[file]] for file in files], int))


def _doubts(split: Path, folders: Mapping[str, Path]) -> list[str]:
    notes = []
    if loose := photos.listed(split):
        notes.append(f"Left out, as they lie in no class folder: {len(loose):,} images.")
    inner = [frozenset(_class_folders(folder)) for folder in list(folders.values())[:5]]
    if len(set(inner)) == 1 and len(inner[0]) > 1:
        notes.append(
            f"The classes were taken to be {_some(folders)}, though each holds the folders "
            f"{_some(inner[0])}. If those are the classes, name the outer folders train and test."
        )
    return notes


def _relative(root: Path, files: Sequence[Path]) -> np.ndarray:
    return np.array([os.fsencode(file.relative_to(root)) for file in files], bytes)


def _some(names: Iterable[str]) -> str:
    first = sorted(names)
    return ", ".join(first[:5]) + (", ..." if first[5:] else "")
