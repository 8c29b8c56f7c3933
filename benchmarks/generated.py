"""Large collections without their images: generated features and placements, between real anchors."""

import time
from contextlib import closing

import numpy as np
from sqlalchemy import select

from kinspace.core.digests import compute_digest
from kinspace.core.settings import Settings
from kinspace.db.engine import Database, iter_batches
from kinspace.db.features import read_features, write_features
from kinspace.db.images import insert_images
from kinspace.db.models import get_collection, lock_collection_by_name
from kinspace.db.placements import NewPlacement, write_placements
from kinspace.db.tables import Content, Image, Model, Placement


def settings_of(variables: dict[str, str]) -> Settings:
    return Settings(**{name.removeprefix("KINSPACE_").lower(): value for name, value in variables.items()})


def name_of(number: int) -> str:
    return f"generated/{number:07}.jpg"


def grow(settings: Settings, numbers: range, features: bool = False) -> np.ndarray:
    """Adds to the default collection images that each blend three anchors, with noise. Returns their positions.

    Without `features`, each has an anchor's bytes. With them it has none, so that decoding it would fail.
    """
    random, positions = np.random.default_rng(numbers.start), []
    with closing(Database(settings)) as database:
        with database.begin_read() as session:
            model = session.get_one(Model, get_collection(session, "default").active_model)
            query = select(Image.digest, Placement.position).join(Placement)
            anchors = dict(
                session.execute(query.where(Placement.model_id == model.id, Placement.anchor)).all()
            )
            stored = {id: read_features(session, id, list(anchors)) for id in model.extractors if features}
        blocks = {
            id: np.array([np.frombuffer(own[d], "<f2") for d in anchors], "f4") for id, own in stored.items()
        }
        given, known = np.array(list(anchors.values())), list(anchors)
        for page in iter_batches(numbers, 10_000):
            names, parents = list(map(name_of, page)), random.integers(len(known), size=(len(page), 3))
            shares = random.dirichlet([1, 1, 1], len(page)).astype("f4")
            digests = [
                compute_digest(n.encode()) if features else known[p]
                for n, p in zip(names, parents[:, 0], strict=True)
            ]
            positions.append(_blend(given, parents, shares, random))
            points = ((positions[-1] - given.mean(axis=0)) / model.unit).astype("f4")
            with database.begin_write() as session:
                if features:
                    session.execute(Content.__table__.insert(), [{"digest": digest} for digest in digests])
                ids = insert_images(
                    session,
                    lock_collection_by_name(session, "default"),
                    dict(zip(names, digests, strict=True)),
                )
                placed = [
                    NewPlacement(ids[name], position, point, False, random.random(), random.random())
                    for name, position, point in zip(names, positions[-1], points, strict=True)
                ]
                write_placements(session, model.id, placed)
                for id, block in blocks.items():
                    rows = map(bytes, _blend(block, parents, shares, random).astype("<f2"))
                    write_features(
                        session, {(digest, id): row for digest, row in zip(digests, rows, strict=True)}
                    )
    return np.concatenate(positions)


def _blend(
    values: np.ndarray, parents: np.ndarray, shares: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    noise = random.standard_normal((len(parents), values.shape[1]), "f4") * values.std(axis=0) / 3
    return sum((values[own] * share[:, None] for own, share in zip(parents.T, shares.T, strict=True)), noise)


def wait_for_index(settings: Settings) -> None:
    with closing(Database(settings)) as database:
        while True:
            with database.begin_read() as session:
                if session.get_one(Model, get_collection(session, "default").active_model).indexed:
                    return
            time.sleep(0.5)
