"""Limits on the size of input. docs/files.md documents them for users."""

from .errors import LimitError

MAX_IMAGE_PIXELS = 260_000_000
MAX_IMAGE_SIDE = 1_000_000
MAX_IMAGE_BYTES = 512 * 2**20
MAX_TABLE_BYTES = 512 * 2**20
MAX_TABLE_ROWS = 10_000_000
MAX_REQUEST_BYTES = 2**30
MAX_JSON_BYTES = 64 * 2**20
MAX_FILES_PER_REQUEST = 500
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 1000
MAX_FEATURES = 20_000
MAX_RECIPE_BYTES = 64 * 2**10
MAX_GRID_POINTS = 5000
MAX_RECIPE_SETTINGS = 50_000
MAX_NEIGHBOURS = 1000
MAX_RESPONDENTS = 100_000
MAX_STUDY_BODY_BYTES = 2**14
MAX_STUDY_EVENTS_PER_MINUTE = {"requests": 30_000, "answers": 10_000, "new respondents": 1000}
"""The maximum counts per minute on one study's link."""
MAX_RESPONDENT_REQUESTS_PER_MINUTE = 300
MAX_PAGE_SIZE = 10_000
MAX_REMOVALS = 100_000
MIN_ANCHORS = 10
MIN_TAG_EXAMPLES = 5
MAX_LABELLED_IMAGES = 10_000
MAX_TAGS = 1000
MAX_FILTER_TAGS = 20
MAX_CONDITIONS = 20
MAX_CONDITION_LENGTH = 50_000
MAX_SEARCH_NAMES = 1000
MAX_SEARCH_HITS = 100_000
"""The maximum number of neighbours, summed over all the names in one request."""
MAX_METADATA_COLUMNS = 200
MAX_METADATA_LENGTH = 10_000
MAX_MATRIX_IMAGES = {"csv": 10_000, "parquet": 10_000, "npz": 10_000, "mat": 5000, "xlsx": 2000}
"""The maximum number of images in an exported distance matrix, by file format."""
MAX_SCREEN_IMAGES = 100
MAX_TRIPLETS = 20_000_000
MAX_MODEL_BYTES = 512 * 2**20
MAX_COMPARISON_QUERIES = 50
MAX_COMPARISON_NEIGHBOURS = 20
MAX_COMPARISON_IMAGES = 5000
MAX_COMPARISON_EXTRACTIONS = 500


def check_file_size(size: int, max_bytes: int) -> None:
    """Raise LimitError if `size` exceeds `max_bytes`."""
    if size > max_bytes:
        raise LimitError(f"the file is larger than {max_bytes // 2**20} MB.")
