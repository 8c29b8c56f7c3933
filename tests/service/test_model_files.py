import json
from types import SimpleNamespace

import numpy as np
import pytest
from support.sites import extract_matrix, get_positions, read_csv, write_csv

from kinspace.core.digests import compute_digest
from kinspace.core.errors import InputError, NotFoundError, SetupError
from kinspace.core.schemas.models import MODEL_FILE_MAGIC
from kinspace.core.serialization import serialize_model
from kinspace.features.imported import Imported
from kinspace.features.networks.weights import find_weights
from kinspace.features.onnx_file import OnnxFile
from kinspace.models.model_file import read_model_file, write_model_file

COLOUR_RECIPE = 'name = "colour"\nfolds = 2\n[[features]]\nkind = "colour"\n'


@pytest.fixture(scope="module")
def exported_model(trained, tmp_path_factory):
    file = tmp_path_factory.mktemp("published") / "pebbles.kinspace"
    card = trained.client.export_model(file)
    data = file.read_bytes()
    return SimpleNamespace(file=file, card=card, data=data, model=read_model_file(data))


def build_model_file(exported_model, model=None, **card):
    """Return a model file with a valid checksum, with `model` and the fields in `card` replacing the exported ones."""
    header = json.dumps(exported_model.card.model_dump() | card).encode()
    body = header + b"\n" + serialize_model(model or exported_model.model)
    return MODEL_FILE_MAGIC + compute_digest(body).encode() + b"\n" + body


def replace_field(instance, path, value):
    """Return a copy of `instance` in which the field at the dotted `path` is `value`."""
    field, _, rest = path.partition(".")
    return instance.model_copy(
        update={field: replace_field(getattr(instance, field), rest, value) if rest else value}
    )


def replace_first_extractor(model, extractor):
    specs = [replace_field(model.extractor_specs[0], "extractor", extractor), *model.extractor_specs[1:]]
    recipe = model.recipe | {"features": [*model.recipe["features"], extractor.model_dump(mode="json")]}
    return model.model_copy(update={"extractor_specs": specs, "recipe": recipe})


def test_imported_model_reproduces_original_placements(exported_model, trained, client, pebbles, tmp_path):
    placed_files = [file for file in pebbles.files if trained.rows[file.name]["origin"] == "placed"][:4]
    anchor = next(file for file in pebbles.files if trained.rows[file.name]["origin"] == "anchor")
    names = [file.name for file in placed_files]
    assert client.import_model(exported_model.file).state == "active"
    client.add(placed_files)
    positions = get_positions(client)
    expected = extract_matrix(trained.rows, names, pebbles.dimensions)
    np.testing.assert_allclose([positions[name] for name in names], expected, atol=1e-9)

    assert client.report(html=tmp_path / "report.html").held_out == trained.client.report().held_out
    assert len(client.search(placed_files[0], 2).neighbours) == 2
    assert client._api.send("GET", "map") and client._api.send("GET", "map/points", params={"x": 0, "y": 1})
    assert client.import_model(exported_model.file, activate=False).state == "kept"
    assert [model.state for model in client.models()] == ["active", "kept"]
    assert client.compare(1, 2, sample=2, k=2).overlap == 1

    client.add(anchor)
    client.export(tmp_path / "all.csv")
    assert read_csv(tmp_path / "all.csv")[anchor.name]["origin"] == "anchor"

    (original,), (imported,) = (
        result.placements
        for result in (trained.client.place(anchor), client.place(anchor, model=exported_model.file))
    )
    assert imported.coordinates == pytest.approx(original.coordinates, abs=1e-9)
    assert (imported.radius, imported.novelty) == pytest.approx((original.radius, original.novelty))


@pytest.mark.parametrize("deployment", ["shared_embedded"], indirect=True)
class TestEmbedded:
    def test_place_command_needs_no_collection(self, exported_model, trained, embedded, pebbles):
        files = [file for file in pebbles.files if trained.rows[file.name]["origin"] == "placed"][:2]
        embedded.run_cli(
            "place", *files, "--model", exported_model.file, "--out", "out.csv", KINSPACE_HOME=""
        )
        assert [path.name for path in embedded.directory.iterdir()] == ["out.csv"]
        actual, expected = (
            extract_matrix(rows, [file.name for file in files], pebbles.dimensions)
            for rows in (read_csv(embedded.directory / "out.csv"), trained.rows)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-9)

    def test_model_card_has_weights_checksum(self, exported_model, deployment):
        (requirement,) = (requirement for requirement in exported_model.card.needs if requirement.repository)
        with deployment.open_context() as context:
            assert requirement.sha256 == compute_digest(
                find_weights(requirement.repository, context.settings.weights).read_bytes()
            )

    def test_truncation_or_bit_flip_is_rejected(self, exported_model):
        data = exported_model.data
        for offset in [*range(0, 120, 7), *np.linspace(120, len(data) - 1, 10, dtype=int)]:
            for corrupt_data in (
                data[:offset],
                data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :],
            ):
                with pytest.raises(InputError, match=r"not a Kinspace model|damaged or cut short"):
                    read_model_file(corrupt_data)

    def test_invalid_file_is_rejected_and_changes_nothing(self, exported_model, client, tmp_path):
        model = exported_model.model
        shifts, weights = model.space.search_shifts, model.space.ensemble.blend.weights
        files = [
            ("not a Kinspace model", b"\x80\x04cos\nsystem\n."),
            ("Upgrade", build_model_file(exported_model, format=99)),
            ("Upgrade", build_model_file(exported_model, replace_field(model, "format", 99))),
            (
                "do not fit",
                build_model_file(exported_model, replace_field(model, "space.search_shifts", shifts[:-1])),
            ),
            (
                "not sound",
                build_model_file(
                    exported_model, replace_field(model, "space.ensemble.blend.weights", weights[:, :-1])
                ),
            ),
            ("not sound", build_model_file(exported_model, replace_field(model, "space.unit", float("nan")))),
            ("imported", build_model_file(exported_model, replace_first_extractor(model, Imported()))),
            (
                "asks to read",
                build_model_file(
                    exported_model, replace_first_extractor(model, OnnxFile(name="n", file="../n.onnx"))
                ),
            ),
        ]
        for message, data in files:
            (tmp_path / "theirs").write_bytes(data)
            with pytest.raises(InputError, match=f"^theirs: .*{message}"):
                client.import_model(tmp_path / "theirs")
        with pytest.raises(NotFoundError):
            client.models()

    def test_weights_with_different_checksum_are_rejected(self, exported_model, client, pebbles, tmp_path):
        specs = [
            replace_field(spec, "version", spec.version[:-64] + "0" * 64) if spec.kind == "dinov2" else spec
            for spec in exported_model.model.extractor_specs
        ]
        (tmp_path / "theirs").write_bytes(
            build_model_file(exported_model, replace_field(exported_model.model, "extractor_specs", specs))
        )
        with pytest.raises(SetupError, match=f"dinov2-small with the SHA-256 {'0' * 64}"):
            client.place(pebbles.files[0], model=tmp_path / "theirs")

    def test_export_strips_directories_from_paths(self, exported_model):
        network = OnnxFile(name="n", file="/home/ada/secret/n.onnx")
        data = write_model_file(replace_first_extractor(exported_model.model, network))
        assert b"/home/ada" not in data
        assert read_model_file(data).extractor_specs[0].extractor.list_file_paths() == ["n.onnx"]

    def test_model_with_imported_features_cannot_be_exported(self, exported_model):
        with pytest.raises(InputError, match="nobody else can compute"):
            write_model_file(replace_first_extractor(exported_model.model, Imported()))

    def test_export_contains_no_images_or_respondents(self, client, collection, pebbles, tmp_path):
        names = [file.name for file in pebbles.few_files]
        truth, generator = extract_matrix(pebbles.truth, names, pebbles.dimensions), np.random.default_rng(0)
        rows = [["respondent", "probe", "chosen", "other"]]
        for number in range(300):
            probe, *pair = generator.choice(len(names), 3, replace=False)
            pair.sort(key=lambda other: np.linalg.norm(truth[other] - truth[probe]))
            rows.append([f"prolific-{number % 3}", *(names[index] for index in (probe, *pair))])
        rows += [["prolific-careless", name, names[0], name] for name in names[1:6]]
        client.add(pebbles.few_files)
        answers = write_csv(tmp_path / "answers.csv", rows)
        assert client.import_answers(answers, order="anchor-near-far").excluded
        client.train(COLOUR_RECIPE, dimensions=2)
        client.export_model(tmp_path / "model")
        data = (tmp_path / "model").read_bytes()
        assert b"catch trials" in data
        for private_text in ("prolific", collection, str(tmp_path), "JFIF", "IHDR"):
            assert private_text.encode() not in data
        assert client.import_model(tmp_path / "model").placed == len(names)
