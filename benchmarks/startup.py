"""The cold-start time of CLI commands on the rocks' model. Each value is the median of seven runs."""

from harness import create_temporary_directory, measure_median_ms, parse_data_directory, print_metric, run_cli


def main() -> None:
    rocks = parse_data_directory(__doc__) / "rocks"
    image = next((rocks / "images").iterdir())
    with create_temporary_directory() as directory:
        run_cli(directory, "run", rocks / "images", "--coords", rocks / "coords_train.csv")
        for arguments, maximum in (
            (["--help"], 0.3),
            (["status"], 1),
            (["place", image], 2),
            (["search", image.name], None),
        ):
            seconds = (
                measure_median_ms(lambda _, arguments=arguments: run_cli(directory, *arguments), 7) / 1000
            )
            print_metric(f"kinspace {arguments[0]}", seconds, maximum=maximum)


if __name__ == "__main__":
    main()
