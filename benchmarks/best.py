"""`--recipe best` on the rocks, and compared with the default recipe on the food answers."""

from answers import measure_food_accuracy
from harness import (
    compute_r2,
    create_temporary_directory,
    parse_data_directory,
    print_metric,
    run_rocks_split,
)


def main() -> None:
    data_directory = parse_data_directory(__doc__)
    with create_temporary_directory() as directory:
        split = run_rocks_split(directory, data_directory / "rocks", "--recipe", "best")
        print_metric("rocks: the whole command, seconds", split.seconds)
        print_metric("  reported R²", split.report["held_out"]["r2"])
        print_metric("  R² on the 90", compute_r2(split.predicted, split.y_true), minimum=0.81)
        best = measure_food_accuracy(directory, data_directory / "food", "--recipe", "best")
        print_metric("food: answers about held-out dishes, %", best)
        print_metric(
            "  points over the default",
            best - measure_food_accuracy(directory, data_directory / "food"),
            minimum=0,
        )


if __name__ == "__main__":
    main()
