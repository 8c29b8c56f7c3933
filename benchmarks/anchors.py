"""Training time and memory: `run` on 400 and 4,000 food images, and `train` on 50,000 generated anchors."""

from generated import add_generated_images, format_image_name
from harness import (
    compute_colour_coordinates,
    create_temporary_directory,
    measure_usage,
    parse_data_directory,
    print_metric,
    run_cli,
    symlink_files,
    write_coordinates,
)

from kinspace.core.settings import Settings

GENERATED_ANCHOR_COUNT = 50_000


def main() -> None:
    files, seconds = sorted((parse_data_directory(__doc__) / "food/images").iterdir()), {}
    for anchor_count in (4000, 400):
        with create_temporary_directory() as directory:
            coords = write_coordinates(
                directory / "coords.csv",
                [file.name for file in files[:anchor_count]],
                compute_colour_coordinates(files[:anchor_count]),
            )
            images = symlink_files(directory / "images", files[:anchor_count])
            with measure_usage() as run_usage:
                run_cli(directory, "run", images, "--coords", coords)
            print_metric(
                f"run on {anchor_count:,} anchors, seconds",
                seconds.setdefault(anchor_count, run_usage.seconds),
            )
            print_metric("  all processes together, MB", run_usage.total_mb)
            if anchor_count > 400:
                continue
            print_metric("4,000 over 400", seconds[4000] / seconds[400], maximum=15)

            positions = add_generated_images(
                Settings(home=directory / ".kinspace"),
                range(GENERATED_ANCHOR_COUNT - anchor_count),
                features=True,
            )
            generated_coords = write_coordinates(
                directory / "many.csv", list(map(format_image_name, range(len(positions)))), positions
            )
            with measure_usage() as train_usage:
                run_cli(directory, "import", "coords", generated_coords)
                verdict = run_cli(directory, "train").stdout
            print_metric(
                f"import and train on {GENERATED_ANCHOR_COUNT:,} anchors, seconds", train_usage.seconds
            )
            print_metric("  largest process, MB", train_usage.max_process_mb)
            print_metric("  all processes together, MB", train_usage.total_mb, maximum=4096)
            print(verdict)


if __name__ == "__main__":
    main()
