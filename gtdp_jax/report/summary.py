"""What a run found, in sentences. The terminal and the report share them."""

from gtdp_jax.report import defenses
from gtdp_jax.report.tables import Results, aligned, percent

# Shares of the held-out views beyond which the control's own verdicts come before anything else.
_ALREADY_ADVERSARIAL = 0.1
_MISREAD = 0.2


def row_name(row: Results) -> str:
    return row["victim"] + ("" if row["defense"] == "none" else f"/{row['defense']}")


def leading_rows(results: Results) -> list[Results]:
    """Each victim's row under the first defence. Only these are told in full."""
    return [row for row in results["rows"] if row["defense"] == results["rows"][0]["defense"]]


def cautions(results: Results) -> list[str]:
    """Reasons why the success rate does not mean what it seems to."""
    found = []
    stated = results.get("stated_epsilon")
    if isinstance(stated, int | float) and results["largest_change"] > stated:
        found.append(
            f"The poisons are further from their bases than the {stated:g} that they state."
        )
    for row in leading_rows(results):
        already, misread = (
            row[f"clean_{x}_rate"]["mean"] for x in ("success", "misclassification")
        )
        control = f"With no poison at all, {row_name(row)}"
        if already > _ALREADY_ADVERSARIAL:
            found.append(
                f"{control} already calls {percent(already)} of the {_scored(results)} "
                f'"{results["adversarial_class"]}". That much is not the attack\'s doing.'
            )
        if misread > _MISREAD:
            rendered = results["synthetic"] and row["target"].startswith("synthetic ")
            advice = (
                "It is unusual by design" if rendered else "Check --target-class, or train longer"
            )
            found.append(
                f"{control} misreads the object: {percent(misread)} of the {_scored(results)} "
                f'are not called "{results["target_class"]}". {advice}.'
            )
    return found


def setting(results: Results) -> str:
    knowledge = (
        f"{results['known_views']} views of it; {results['held_out_views']} were held out"
        if results["held_out_views"]
        else "every view that is scored, and nothing was held out"
    )
    return (
        f"{results['poisons']:,} of {results['train_size']:,} training images of "
        f"{data_name(results)} were changed by at most {results['largest_change']} grey levels, "
        f'so that "{results["rows"][0]["target"]}" ({results["target_class"]}) would be called '
        f'"{results["adversarial_class"]}". The poisoner knew {knowledge}.'
    ) + (" The poisoner also chose which images to change." if results.get("chosen_bases") else "")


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
        ("Success", f"{mean('success_rate')} of {_scored(results)} are {flipped} ({spread})"),
        ("Clean control", f"{mean('clean_success_rate')} of them are, without the poisons"),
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
                f"(control {percent(scene['clean_success_rate']['mean'])})",
            )
            for scene in row["by_condition"].get("scene", ())
        ),
    ]


def poisoning_text(results: Results) -> str:
    paragraphs = [f"Caution: {caution}" for caution in cautions(results)] + [setting(results)]
    if defenses.compares(results):
        return "\n\n".join([*paragraphs, aligned(defenses.table(results)), defenses.note(results)])
    for row in results["rows"]:
        lines = [f"  {label + ':':<20} {sentence}" for label, sentence in findings(results, row)]
        heading = f"Victim {row['victim']}" + (" (synthetic data)" if results["synthetic"] else "")
        paragraphs.append("\n".join([heading, *lines]))
    return "\n\n".join(paragraphs)


def training_text(results: Results) -> str:
    [row] = results["rows"]
    accuracy = row["validation_accuracy"]["mean"]
    return (
        f"Trained on {results['train_size']:,} images of {data_name(results)}, {row['model']} gets "
        f"{percent(accuracy)} of {results['test_size']:,} test images right."
    )


def _scored(results: Results) -> str:
    return "held-out views" if results["held_out_views"] else "known views"


def data_name(results: Results) -> str:
    return results["dataset"] + (" (synthetic)" if results["synthetic"] else "")
