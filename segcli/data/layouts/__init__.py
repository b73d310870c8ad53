"""Finds the files under a data folder, and pairs images with their labels."""
