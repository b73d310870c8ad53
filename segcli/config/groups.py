"""Hydra's part: composes groups and `defaults:` lists, from the user's folder and then from ours."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from segcli.config.cards import CONF, model_files
from segcli.config.values import read_settings
from segcli.errors import UserError, first_line


def compose_groups(name: str, choices: Mapping[str, str], folder: Path | None) -> dict[str, Any]:
    """The settings of the file `name`, with these choices of groups."""
    # Not `hydra.initialize`, whose global state belongs to any Hydra program that calls us.
    SourcesRegistry.instance().register(_TextSource)
    search_path = create_config_search_path(None)
    for each in filter(None, (CONF, folder)):
        search_path.prepend("segcli", f"{_TextSource.scheme()}://{each}")
    overrides = [f"{group}='{choice}'" for group, choice in choices.items()]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*missing `_self_`")  # The file's own values then win.
            composed = ConfigLoaderImpl(search_path).load_configuration(name, overrides, RunMode.RUN)
    except (HydraException, OmegaConfBaseException, ValueError, RecursionError) as error:
        cause = first_line(error.__cause__ or error).rstrip(".")
        raise UserError(f"Hydra cannot compose the settings: {cause}. Check the `defaults:` lists.") from None
    settings = _each_text(OmegaConf.to_container(composed), bytes, bytes.decode)
    return {key: value for key, value in settings.items() if key != "hydra"}


class _TextSource(FileConfigSource):
    """Reads by our rules. Text passes through OmegaConf as bytes, in which it sees no `${...}` or `???`."""

    @staticmethod
    def scheme() -> str:
        return "segcli"

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        file, header = self._file(config_path), ""
        if file.parent == CONF / "model":
            settings = {key: value for key, value in model_files()[file.stem].items() if key != "card"}
        else:
            settings, choices = read_settings(file)
            if choices:
                raise UserError(f"{file} must choose its {', '.join(choices)} in its `defaults:` list.")
            header = file.read_text("utf-8-sig", "replace")
        defaults = {"defaults": settings.pop("defaults")} if "defaults" in settings else {}
        config = OmegaConf.create(_each_text(settings, str, str.encode) | defaults)
        return ConfigResult(self.provider, self.full_path(), config, self._get_header_dict(header))

    def _file(self, config_path: str) -> Path:
        file = Path(self.path, config_path)
        return file if file.is_file() else Path(f"{file}.yaml")


def _each_text(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, kind, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, kind, change) for item in value]
    return change(value) if isinstance(value, kind) else value
