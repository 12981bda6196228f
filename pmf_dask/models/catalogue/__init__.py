"""Every preset, by name."""

from __future__ import annotations

from dataclasses import replace

from pmf_dask.models.catalogue import counts, gaussian, networks
from pmf_dask.models.catalogue.preset import SAMPLERS, VARIATIONAL, Preset

__all__ = ["ALIASES", "PRESETS", "SAMPLERS", "VARIATIONAL", "Preset"]

PRESETS = gaussian.PRESETS | networks.PRESETS | counts.PRESETS

# Other names in the literature.
ALIASES = gaussian.ALIASES | counts.ALIASES
PRESETS |= {
    alias: replace(PRESETS[name], description=f"Another name for {name}")
    for alias, name in ALIASES.items()
}
