"""Finds what a poison set says about itself. Nothing here imports JAX."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gtdp_jax.errors import InputError

FORMAT = 1
NAME = "manifest.json"
# A run keeps its manifest and its views here, so that sharing poisons.npz shares no photo.
BESIDE_RUN = "target.npz"


def read(path: Path) -> dict[str, Any]:
    """An export's or a run's manifest, or failing that the run's config. Empty if it has none."""
    folder = path.parent if path.name == "poisons.npz" else path
    archive = path if path.is_file() else path / "poisons.npz"
    try:
        for file in archive, folder / BESIDE_RUN, folder / NAME, folder / "config.json":
            if file.is_file():
                zipped = file == archive or file.name == BESIDE_RUN
                found = _embedded(file) if zipped else json.loads(file.read_bytes())
                if found is not None:
                    break
        else:
            return {}
        newer, _ = found["format"] > FORMAT, found["settings"].items()
    except (
        AttributeError,
        EOFError,
        KeyError,
        OSError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"cannot read the poison set in {file} ({error}). Give a run folder or an export. If a "
            "run's file is damaged, repeating that run's command mends it."
        ) from error
    if newer:
        raise InputError(f"{path} was written by a newer release. Upgrade gtdp-jax to open it.")
    return found


def old_behaviour(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that came with 0.4.0, set to do what earlier releases did with these settings."""
    mirror = "off" if settings.get("dataset") == "mnist" else "on"
    return {"mirror": mirror, "photo_fit": "crop", "color_profiles": "ignore"}


def _embedded(archive: Path) -> Any:
    import numpy as np

    with zipfile.ZipFile(archive) as zipped:
        if "manifest.npy" not in zipped.namelist():
            return None
        return json.loads(np.lib.format.read_array(zipped.open("manifest.npy")).item())
