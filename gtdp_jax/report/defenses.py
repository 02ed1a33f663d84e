"""The table of victims by defences."""

from gtdp_jax.report.tables import Results, percent

COLUMNS = (
    "Victim", "Defence", "Success", "95% interval", "Control", "Margin", "Control", "Accuracy",
    "Control", "Poisons caught", "Clean images lost",
)  # fmt: skip


def compares(results: Results) -> bool:
    return any(row["defense"] != "none" for row in results["rows"])


def margins(scores: Results) -> str:
    return f"{scores['margin']['mean']:+.1f} (control {scores['clean_margin']['mean']:+.1f})"


def table(results: Results) -> list[tuple[str, ...]]:
    def cells(row: Results) -> tuple[str, ...]:
        def mean(name: str) -> str:
            if not row.get(name):
                return ""
            return f"{row[name]['mean']:+.1f}" if "margin" in name else percent(row[name]["mean"])

        interval = " to ".join(map(percent, (row["success_rate"] or {}).get("ci95") or ()))
        rest = ["clean_success_rate", "margin", "clean_margin", "validation_accuracy"]
        rest += ["clean_validation_accuracy", "caught_rate", "lost_rate"]
        success = mean("success_rate") or "not scored"
        return row["victim"], row["defense"], success, interval, *map(mean, rest)

    return [COLUMNS, *map(cells, results["rows"])]


def note(results: Results) -> str:
    sentence = (
        "Each control trains with the same defence on clean data. The margin is the adversarial "
        "class's logit minus the highest other, so a view flips at 0. Unless their maker says "
        "otherwise, these poisons did not adapt to the defences."
    )
    if results["share_of_class"] > 0.2 and any("caught_rate" in row for row in results["rows"]):
        sentence += (
            f" They are {results['share_of_class']:.0%} of their class, and the filters were made "
            "for a small share."
        )
    return sentence
