"""The table of victims by defences."""

from gtdp_jax.report.tables import Results, percent

COLUMNS = (
    "Victim", "Defence", "Success", "95% interval", "Control", "Accuracy", "Control",
    "Poisons caught", "Clean images lost",
)  # fmt: skip


def compares(results: Results) -> bool:
    return any(row["defense"] != "none" for row in results["rows"])


def table(results: Results) -> list[tuple[str, ...]]:
    def cells(row: Results) -> tuple[str, ...]:
        def mean(name: str) -> str:
            return percent(row[name]["mean"]) if name in row else ""

        interval = " to ".join(map(percent, row["success_rate"]["ci95"] or ()))
        rest = ["clean_success_rate", "validation_accuracy", "clean_validation_accuracy"]
        rest += ["caught_rate", "lost_rate"]
        return row["victim"], row["defense"], mean("success_rate"), interval, *map(mean, rest)

    return [COLUMNS, *map(cells, results["rows"])]


def note(results: Results) -> str:
    sentence = (
        "Each control trains with the same defence on clean data. Unless their maker says "
        "otherwise, these poisons did not adapt to the defences."
    )
    if results["share_of_class"] > 0.2 and any("caught_rate" in row for row in results["rows"]):
        sentence += (
            f" They are {results['share_of_class']:.0%} of their class, and the filters were made "
            "for a small share."
        )
    return sentence
