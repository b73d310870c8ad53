"""Masks to train on where nobody drew any: from a teacher, or spread from strokes."""
