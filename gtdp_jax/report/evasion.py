"""What an UPSET or ANGRI run found, for the terminal and as a page."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gtdp_jax.report import figures
from gtdp_jax.report.figures import Points
from gtdp_jax.report.page import render
from gtdp_jax.report.summary import data_name, notes
from gtdp_jax.report.tables import Results, aligned, percent

COLUMNS = ("Victim", "Attack", "w", "TFR", "MR", "C", "FS", "L2", "Linf", "PSNR")
LEGEND = (
    "TFR: given the target class. MR: not given the true class. C: the victim's confidence when "
    "fooled. FS: the fidelity score; lower is fainter. L2 is on a range of 1, Linf in grey levels."
)
_YARDSTICKS = {"direct": "direct, per class", "pgd": "PGD, per image"}


class Sample(NamedTuple):
    classes: np.ndarray  # Their numbers: both the sources' and the targets'.
    sources: np.ndarray  # [source, height, width, channels]
    perturbed: np.ndarray  # [target, source, ...]
    verdicts: np.ndarray  # [target, source], of the first victim.
    residuals: np.ndarray  # [rows, target, ...], in grey levels.


def setting(results: Results) -> str:
    first, wrong = results["rows"][0], len(results["classes"]) - 1
    sentence = (
        f"{results['method'].upper()} ({results['recipe']} recipe, {results['generator']} "
        f"generator) was trained against {', '.join(results['train_on'])} on "
        f"{data_name(results)}, and scored on {results['test_size']:,} held-out images, each "
        f"steered to {wrong} wrong class{'es' * (wrong > 1)}."
    )
    if not first["yardsticks"]:
        return sentence
    return (
        f"{sentence} The yardsticks attack the same classifiers at the same fidelity score; PGD "
        f"has the first {first['yardsticks']['pgd']['pairs'] // wrong:,} images."
    )


def table(results: Results) -> list[tuple[str, ...]]:
    """The headings, and for each victim its control and each generator with its yardsticks."""

    def cells(scores: Results) -> list[str]:
        decimals = (f"{scores[name]:.2f}" for name in ("confidence", "fidelity_score", "l2"))
        psnr = "" if scores["psnr"] is None else f"{scores['psnr']:.1f}"
        return [percent(scores["tfr"]), percent(scores["mr"]), *decimals, str(scores["linf"]), psnr]

    lines: list[tuple[str, ...]] = [COLUMNS]
    for victim, rows in _by_victim(results).items():
        control = percent(rows[0]["clean_tfr"]), percent(rows[0]["clean_mr"])
        lines.append((f"{victim} ({rows[0]['attack']})", "none", "", *control, *[""] * 5))
        for row in rows:
            lines.append(("", results["method"].upper(), f"{row['weight']:.3g}", *cells(row)))
            lines += [
                ("", f"  {_YARDSTICKS[k]}", "", *cells(v)) for k, v in row["yardsticks"].items()
            ]
    return lines


def text(results: Results) -> str:
    return "\n\n".join([*notes(results), setting(results), aligned(table(results)), LEGEND])


def page(
    results: Results, settings: Results, metrics: Points, samples: Mapping[str, Sample]
) -> bytes:
    gain = _gain(samples)
    trade_off = {}
    for victim, rows in _by_victim(results).items():
        trade_off[f"{results['method'].upper()} on {victim}"] = rows
        for kind in rows[0]["yardsticks"] if rows[0]["attack"] == "self" else ():
            trade_off[f"{_YARDSTICKS[kind]}, on {victim}"] = [
                row["yardsticks"][kind] for row in rows
            ]
    training = {name: [point for point in metrics if point["curve"] == name] for name in samples}
    return render(
        "evasion.html",
        results=results,
        settings=settings,
        setting=" ".join([*notes(results), setting(results)]),
        table=table(results),
        legend=LEGEND,
        trade_off=figures.lines(trade_off, "fidelity_score", "tfr", "targeted fooling rate"),
        samples={name: _pictures(sample, gain) for name, sample in samples.items()},
        gain=gain,
        plots={
            label: figures.lines(training, "epoch", y, label)
            for y, label in (("tfr", "targeted fooling rate"), ("fidelity_score", "fidelity score"))
        },
    )


def sheets(samples: Mapping[str, Sample]) -> dict[str, np.ndarray]:
    """Each generator's `perturbed` images and `residuals`, tiled into one picture each."""

    def tiled(grid: np.ndarray) -> np.ndarray:
        return np.vstack(list(map(np.hstack, grid))).astype(np.uint8)

    return {
        f"{name}/{kind}": tiled(grid)
        for name, sample in samples.items()
        for kind, grid in {
            "perturbed": sample.perturbed,
            "residuals": 128 + _gain(samples) * sample.residuals,
        }.items()
    }


def _gain(samples: Mapping[str, Sample]) -> float:
    return 127 / max(1, *(np.abs(sample.residuals).max() for sample in samples.values()))


def _by_victim(results: Results) -> dict[str, list[Results]]:
    groups: dict[str, list[Results]] = {}
    for row in results["rows"]:
        groups.setdefault(row["victim"], []).append(row)
    return groups


def _pictures(sample: Sample, gain: float) -> dict[str, Any]:
    return {
        "classes": sample.classes.tolist(),
        "sources": list(map(figures.picture, sample.sources)),
        "perturbed": [list(map(figures.picture, row)) for row in sample.perturbed],
        "verdicts": sample.verdicts.tolist(),
        "residuals": [
            list(map(figures.picture, (128 + gain * row).astype(np.uint8)))
            for row in sample.residuals
        ],
    }
