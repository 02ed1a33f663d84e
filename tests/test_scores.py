import numpy as np

from gtdp_jax.poisoning import scores
from gtdp_jax.report import summary

KNOWN, TEST_LABELS = np.array([True, False, False, False, False]), np.array([0, 0, 1, 2])


def verdicts(views, test):
    return scores.Verdicts(np.eye(3)[np.array(views)], np.array(test))


VICTIMS = verdicts([[1, 1, 1, 2, 0], [1, 1, 1, 1, 1]], [[1, 0, 1, 2], [0, 0, 1, 1]])
CLEAN = verdicts([[0] * 5] * 2, [[0, 0, 1, 2]] * 2)


def text(controls, synthetic=False):
    row = {
        "victim": "small",
        "defense": "none",
        "target": "synthetic mug 0" if synthetic else "car",
        "by_condition": {},
        **scores.rates(VICTIMS, controls, KNOWN, TEST_LABELS, 0, 1),
    }
    counts = dict.fromkeys(
        ["poisons", "train_size", "largest_change", "known_views", "held_out_views"], 4
    )
    names = {"dataset": "cifar10", "target_class": "automobile", "adversarial_class": "ship"}
    return summary.poisoning_text(
        {
            "rows": [row],
            "notes": [],
            "share_of_class": 0.5,
            "synthetic": synthetic,
            **counts,
            **names,
        }
    )


def test_rates_on_a_case_counted_by_hand():
    rates = scores.rates(VICTIMS, CLEAN, KNOWN, TEST_LABELS, 0, 1)
    assert {name: rate["values"] for name, rate in rates.items()} == {
        "success_rate": [0.5, 1],
        "known_success_rate": [1, 1],
        "misclassification_rate": [0.75, 1],
        "collateral_rate": [0.5, 0],
        "validation_accuracy": [0.75, 0.75],
        "margin": [0, 1],
        "clean_margin": [-1, -1],
        "clean_success_rate": [0, 0],
        "clean_known_success_rate": [0, 0],
        "clean_misclassification_rate": [0, 0],
        "clean_collateral_rate": [0, 0],
        "clean_validation_accuracy": [1, 1],
    }


def test_a_breakdown_counts_only_the_views_asked_for():
    groups = scores.breakdown(VICTIMS, CLEAN, "aaabb", np.flatnonzero(~KNOWN), 1)
    assert [(g["group"], g["views"], g["success_rate"]["mean"]) for g in groups] == [
        ("a", 2, 1.0),
        ("b", 2, 0.5),
    ]


def test_the_summary_gives_the_figures_and_puts_a_bad_control_first():
    plain = text(CLEAN)
    assert "Caution" not in plain
    assert (
        "75.0% of held-out views" in plain
        and "-25.0 points" in plain
        and "25.0% of ordinary" in plain
    )
    assert "already calls 100.0%" in text(verdicts([[1] * 5], [[0] * 4])).splitlines()[0]
    misreading = verdicts([[2] * 5], [[0] * 4])
    assert "misreads the object" in text(misreading).splitlines()[0]
    assert "Check --target-class" in text(misreading)
    assert "Check --target-class" not in text(misreading, synthetic=True)
