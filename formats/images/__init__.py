"""Discovery, validation and decoding of image files."""
