"""What a run found, in sentences. The terminal and the report share them."""

from gtdp_jax.report import cautions, defenses
from gtdp_jax.report.tables import Results, aligned, percent


def leading_rows(results: Results) -> list[Results]:
    """Each victim's row under the first defence that has rates. Only these are told in full."""
    rows = [row for row in results["rows"] if "unscored" not in row]
    return [row for row in rows if row["defense"] == rows[0]["defense"]]


def setting(results: Results) -> str:
    budget, share = results["poisons"] / results["train_size"], results["share_of_class"]
    return (
        f"{results['poisons']:,} of {results['train_size']:,} training images of "
        f"{data_name(results)} were changed by at most {results['largest_change']} grey levels, "
        f'so that "{results["rows"][0]["target"]}" ({results["target_class"]}) would be called '
        f'"{results["adversarial_class"]}". They are {percent(budget)} '
        f"of the training set, and {percent(share)} of their class. {_knowledge(results)}"
    ) + (" The poisoner also chose which images to change." if results.get("chosen_bases") else "")


def notes(results: Results) -> list[str]:
    return [f"Note: {note}" for note in results["notes"]]


def _knowledge(results: Results) -> str:
    known, held_out = results["known_views"], results["held_out_views"]
    if results.get("known_views_assumed"):
        return (
            f"The poison set does not record which views its poisoner knew. {known} are assumed to "
            f"be known, and {held_out} to be held out."
        )
    if not known:
        return f"The poisoner knew none of its {held_out} views: the poisons were made for others."
    if not held_out:
        return "The poisoner knew every view that is scored, and nothing was held out."
    return f"The poisoner knew {known} views of it; {held_out} were held out."


def findings(results: Results, row: Results) -> list[tuple[str, str]]:
    """A label and a sentence for each headline figure of one victim model."""

    def mean(name: str) -> str:
        return percent(row[name]["mean"])

    success = row["success_rate"]
    if success["ci95"] is None:
        spread = "one victim, so no interval"
    else:
        low, high = map(percent, success["ci95"])
        spread = f"95% interval {low} to {high}, over {len(success['values'])} victims"
    change = row["validation_accuracy"]["mean"] - row["clean_validation_accuracy"]["mean"]
    flipped = f'called "{results["adversarial_class"]}"'
    return [
        (
            "Success",
            f"{mean('success_rate')} of {cautions.scored(results)} are {flipped} ({spread})",
        ),
        ("Clean control", f"{mean('clean_success_rate')} of them are, without the poisons"),
        *([("Margin", _margin(row))] if "margin" in row else []),
        (
            "Validation accuracy",
            f"{mean('validation_accuracy')} against the control's "
            f"{mean('clean_validation_accuracy')} ({100 * change:+.1f} points)",
        ),
        (
            "Others of its class",
            f'{mean("collateral_rate")} of ordinary "{results["target_class"]}" images are '
            f"{flipped} too (control {mean('clean_collateral_rate')}); "
            "a targeted attack leaves them alone",
        ),
        *(
            (
                f"Scene {scene['group']}",
                f"{percent(scene['success_rate']['mean'])} of {scene['views']} held-out views "
                f"(control {percent(scene['clean_success_rate']['mean'])})"
                + (f", margin {defenses.margins(scene)}" if "margin" in scene else ""),
            )
            for scene in row["by_condition"].get("scene", ())
        ),
    ]


def poisoning_text(results: Results) -> str:
    paragraphs = [f"Caution: {caution}" for caution in cautions.of_run(results)]
    paragraphs += [*notes(results), setting(results)]
    if defenses.compares(results):
        return "\n\n".join([*paragraphs, aligned(defenses.table(results)), defenses.note(results)])
    for row in results["rows"]:
        lines = [f"  {label + ':':<20} {sentence}" for label, sentence in findings(results, row)]
        heading = f"Victim {row['victim']}{_training(row)}"
        heading += " (synthetic data)" if results["synthetic"] else ""
        paragraphs.append("\n".join([heading, *lines]))
    return "\n\n".join(paragraphs)


def training_text(results: Results) -> str:
    [row] = results["rows"]
    accuracy = row["validation_accuracy"]["mean"]
    sentence = (
        f"Trained on {results['train_size']:,} images of {data_name(results)}, {row['model']} gets "
        f"{percent(accuracy)} of {results['test_size']:,} test images right."
    )
    return "\n\n".join([*notes(results), sentence])


def _training(row: Results) -> str:
    verb = "fine-tuned" if row.get("fine_tuned") else "trained"
    return (
        f", {verb} for {row['epochs']} epoch{'s' * (row['epochs'] != 1)}" if "epochs" in row else ""
    )


def _margin(row: Results) -> str:
    return (
        f"{defenses.margins(row)}: the adversarial class's logit minus the highest other, so a "
        "view flips at 0"
    )


def data_name(results: Results) -> str:
    return results["dataset"] + (" (synthetic)" if results["synthetic"] else "")
