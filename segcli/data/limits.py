"""Limits on input, far above real use. The pixel limit is the setting `data.max_pixels`."""

MAX_CLASSES = 4096
MAX_BANDS = 512
MAX_ANNOTATION_BYTES = 2 << 30
MAX_TABLE_BYTES = 8 << 20
MAX_OUTLINE = 2_000_000
"""The length of one object's outline in pixels. Filling it takes 80 bytes for each."""
