"""Turns files into pixels, text and places on the map."""
