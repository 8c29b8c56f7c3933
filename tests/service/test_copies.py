"""Only images that show the same picture are reported as copies."""

import pandas as pd
from PIL import Image
from support.icons import FACTORS, draw_factorial_icons, encode_image, scale_image
from support.sites import extract_matrix, write_files

RECIPE = 'folds = 2\n[[features]]\nkind = "colour"\n'


def build_table(values_by_name, columns):
    return pd.DataFrame.from_dict(values_by_name, orient="index", columns=list(columns)).rename_axis("image")


def test_factorial_stimuli_are_not_reported_as_copies(shared_embedded, collection, tmp_path):
    icons = draw_factorial_icons()
    levels_by_name = {f"{''.join(map(str, levels))}.png": levels for levels in icons}
    files = {name: encode_image(icons[levels]) for name, levels in levels_by_name.items()}
    table = build_table(levels_by_name, FACTORS)
    with shared_embedded.open_client(collection) as client:
        client.add(write_files(tmp_path / "icons", files))
        client.import_coords(table)
        client.train(RECIPE)
        report = client.report()
    assert (report.copies, report.copy_groups) == (0, [])
    assert f"very similar features ({report.similar_anchors} images)" in report.methods_paragraph
    assert "copies" not in report.methods_paragraph


def test_report_lists_true_copies(shared_embedded, collection, pebbles, tmp_path):
    first, second = pebbles.files[:2]
    files = {"same.jpg": first, "resized.png": encode_image(scale_image(Image.open(second), 0.9))}
    names = [file.name for file in pebbles.few_files]
    values = extract_matrix(pebbles.truth, [*names, first.name, second.name], pebbles.dimensions)
    with shared_embedded.open_client(collection) as client:
        client.add([*pebbles.few_files, *write_files(tmp_path / "copies", files).iterdir()])
        client.import_coords(
            build_table(dict(zip([*names, *files], values, strict=True)), pebbles.dimensions)
        )
        client.train(RECIPE)
        report = client.report(tmp_path / "report.html")
    assert report.copy_groups == [[first.name, "same.jpg"], [second.name, "resized.png"]]
    assert "copies of the same picture (4 images)" in report.methods_paragraph
    assert "<td><bdi>resized.png</bdi></td>" in (tmp_path / "report.html").read_text("utf-8")


def test_evaluate_distinguishes_copy_from_mirror(shared_embedded, collection, pebbles, tmp_path):
    files = {
        "copy.png": encode_image(Image.open(pebbles.files[0])),
        "mirror.png": encode_image(Image.open(pebbles.files[1]).transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
    }
    names = [file.name for file in pebbles.files[24:36]]
    values = extract_matrix(pebbles.truth, names, pebbles.dimensions)
    with shared_embedded.open_client(collection) as client:
        client.add([*pebbles.files[:36], *write_files(tmp_path, files).iterdir()])
        client.import_coords(pebbles.few)
        client.train(RECIPE)
        table = build_table(dict(zip([*files, *names[2:]], values, strict=True)), pebbles.dimensions)
        images_by_reason = {entry.reason: entry.images for entry in client.evaluate(table).left_out}
    assert images_by_reason["near-copy"] == ["copy.png"]
    assert "mirror.png" in images_by_reason["similar"]
