"""Reads and writes a run's settings, and leaves a config.yaml that the user wrote or edited as it is.

If there is such a file, every setting goes into config.resolved.yaml instead. The user's file then
lacks the KEY=VALUE settings of earlier starts, so a resume takes from it only what was edited since
the last start.
"""

import logging
from copy import deepcopy

from detkit.config.resolver import ConfigResolver, dump_config, dump_tree, read_config_file
from detkit.config.schema import Config
from detkit.config.source import ConfigSource, Tree
from detkit.engine.checkpoint.run_folder import APPLIED_CONFIG, RunFolder, run_output
from detkit.sharing import portable
from detkit.weights.file import RESOLVED_CONFIG

log = logging.getLogger(__name__)


def read_config(folder: RunFolder) -> ConfigSource:
    """What the config.yaml of a run that resumes says, with its base."""
    if folder.resumes and folder.config.is_file():
        resolver = ConfigResolver.of(folder.config)
        return resolver.user.over(resolver.presets)
    return ConfigSource()


def with_saved_settings(
    resolver: ConfigResolver, folder: RunFolder, state_config: Config | None, in_file: ConfigSource
) -> ConfigResolver:
    """Add the settings that a run resumes with. `in_file` is from `read_config`."""
    applied = folder.path / APPLIED_CONFIG
    before = read_config_file(applied).tree if applied.is_file() else {}
    edited = deepcopy(_changed(in_file.tree, before))
    edits = ConfigSource(edited, in_file.origins)
    return resolver.with_saved_run(state_config, folder.path / RESOLVED_CONFIG, edits)


def write_config(folder: RunFolder, config: Config, in_file: ConfigSource) -> None:
    """Write every setting to config.yaml, or beside it if that is the user's."""
    output = run_output(folder.path)
    resolved = folder.path / RESOLVED_CONFIG
    applied = folder.path / APPLIED_CONFIG

    if output.owns(folder.config) or not folder.config.exists():
        output.write_text(folder.config, dump_config(config))
        output.remove([resolved, applied])
    else:
        output.write_text(resolved, dump_config(config))
        output.write_text(applied, dump_tree(portable(in_file.tree)))
        log.info("%s is yours and stays as it is; every setting is in %s", folder.config, resolved)


def _changed(now: Tree, before: Tree) -> Tree:
    """The keys of `now` that are new, or have another value than `before`."""
    changed = {}
    for key, value in now.items():
        if key in before and value == before[key]:
            continue
        both_sections = isinstance(value, dict) and isinstance(before.get(key), dict)
        changed[key] = _changed(value, before[key]) if both_sections else value
    return changed
