"""Refuses a config that changes a model in a way that motet does not implement.

Such a checkpoint would load and then speak badly. Only the keys named here are checked: configs
hold many keys that do not affect serving, so an unknown one is never refused.
"""

from collections.abc import Mapping
from typing import Any

from motet.errors import StartupError

TRANSFORMER = {"attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1}
QWEN3_DECODER = TRANSFORMER | {"hidden_act": "silu", "use_sliding_window": False}


def require(where: str, config: Mapping[str, Any], implemented: Mapping[str, object]) -> None:
    """Each of the `implemented` keys must be absent from `config`, be null, or have that value."""
    for key, value in implemented.items():
        if config.get(key) not in (None, value):
            raise StartupError(
                f"{where} has {key}: {config[key]!r}, and motet implements only {value!r}."
            )


def require_transformer(
    where: str, config: Mapping[str, Any], implemented: Mapping[str, object] = QWEN3_DECODER
) -> None:
    """Do as `require` does for a transformer's config, and also refuse any scaled RoPE."""
    require(where, config, implemented)
    for key in ("rope_scaling", "rope_parameters"):
        plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
        require(where, config.get(key) or {}, plain)
    if "use_sliding_window" in implemented:
        for kind in config.get("layer_types") or ():
            require(where, {"layer_types": kind}, {"layer_types": "full_attention"})
