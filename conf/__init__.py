"""Hydra configuration groups, installed as `segcli.conf`."""
