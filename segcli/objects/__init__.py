"""From masks to objects: finding, measuring, outlining and matching them."""

from segcli.objects.finding import Objects, find_objects
from segcli.objects.flows import ObjectMaps
from segcli.objects.rules import Finder, ObjectRules

__all__ = ["Finder", "ObjectMaps", "ObjectRules", "Objects", "find_objects"]
