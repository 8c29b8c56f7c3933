"""Collections of generated points that have no stored images."""

from kinspace.db.images import begin_uploads, delete_images, get_images_by_name, insert_images
from kinspace.db.models import lock_collection_by_name
from kinspace.db.placements import NewPlacement, write_placements
from kinspace.db.tables import Model


def create_empty_space(database, name, dimension_count, measure="euclidean"):
    """Create the collection `name` with an active model that has no placements. Return the model's id."""
    with database.begin_write() as session:
        collection = lock_collection_by_name(session, name, create=True)
        summary = {"dimensions": [f"d{index}" for index in range(dimension_count)], "measure": measure}
        summary |= {
            "recipe": "",
            "anchors": 0,
            "learned": True,
            "verdict": "",
            "held_out": {},
            "warnings": [],
        }
        model = Model(collection_id=collection.id, number=1, key="", extractors=[], summary=summary, unit=1)
        session.add(model)
        begin_uploads(session, ["0" * 64])
        session.flush()
        collection.active_model = model.id
    return model.id


def add_points(database, name, points):
    """Add an image and its placement to the collection `name` for each image name and vector in `points`."""
    with database.begin_write() as session:
        collection = lock_collection_by_name(session, name)
        ids = insert_images(session, collection, dict.fromkeys(points, "0" * 64))
        rows = [NewPlacement(ids[image], point, point, False, 0, 0) for image, point in points.items()]
        write_placements(session, collection.active_model, rows)


def remove_points(database, name, images):
    with database.begin_write() as session:
        collection = lock_collection_by_name(session, name)
        delete_images(session, collection, list(get_images_by_name(session, collection.id, images).values()))
