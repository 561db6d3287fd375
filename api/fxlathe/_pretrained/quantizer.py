"""fxlathe as a quantizer of transformers. It imports the rest only when a model is loaded.

`from_pretrained` builds the skeleton, finds the files, and is kept from reading them. The weights
then come the way that they do for `fxlathe.load` and `fxlathe.compress`.
"""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

_METHOD: Any = "fxlathe"
# While these do nothing, transformers reads no weight, and swaps no layer for the hub's kernels.
_SILENCED = ("state_dict", "set_use_kernels")
_IGNORED = "_keys_to_ignore_on_load_unexpected"


@register_quantization_config(_METHOD)
class Config(QuantizationConfigMixin):
    """For `from_pretrained(name, quantization_config=...)`, which then compresses as it loads.

    The options are those of `fxlathe.compress`. With `calibration` or `bits`, use that function.
    """

    def __init__(
        self,
        weights: str | None = "int8",
        overrides: Mapping[str, str | None] | None = None,
        hadamard: str | None = "auto",
        **others: Any,
    ) -> None:
        from fxlathe.compression.compress import checked_options

        if unknown := sorted(others.keys() - {"quant_method"}):
            raise TypeError(
                f"Config takes weights, overrides and hadamard, not {unknown[0]}. Calibration and "
                "bits need the dense model: load it, and call fxlathe.compress."
            )
        given = {"weights": weights, "overrides": overrides, "hadamard": hadamard}
        checked = checked_options(given, calibrated=False)
        self.quant_method = _METHOD
        self.weights, self.overrides, self.hadamard = weights, checked.overrides, hadamard


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    _device: Any = None
    _conversions: Any = None

    def update_device_map(self, device_map: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, dict) else set()
        if len(places) > 1 or "disk" in places:
            raise ValueError(
                "a compressed model lives on one device, so its device_map may name only one. "
                "To share it among processes, use fxlathe.compile(model, mesh=mesh)."
            )
        self._device = next(iter(places), None)

    def update_attn_implementation(self, config: Any) -> Any:
        """The last chance to change the config before the files are looked for."""
        from fxlathe.checkpoints.manifest import INDEX

        if getattr(config, "distributed_config", None) is not None:
            raise ValueError(
                "transformers cannot shard a compressed model. Load it whole, and use "
                "fxlathe.compile(model, mesh=mesh)."
            )
        self._keeps_attention = config._attn_implementation is not None
        if self.pre_quantized:
            config.transformers_weights = INDEX
        return config

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        # Without files there is a state dict, which transformers reads before it is compressed.
        self._files = [Path(each) for each in given.get("checkpoint_files") or ()]
        if self._files:
            self._ignored = getattr(model, _IGNORED)
            vars(model).update(dict.fromkeys(_SILENCED, lambda *_, **__: {}) | {_IGNORED: {".*"}})

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        if "state_dict" not in vars(model):
            return weight_conversions
        self._conversions = weight_conversions
        return []

    def postprocess_model(self, model: Any, **_: Any) -> None:
        from fxlathe.checkpoints.hugging_face import unmark
        from fxlathe.checkpoints.pretrained import fill_from_checkpoint
        from fxlathe.generation import stock
        from fxlathe.kernels import gpu

        for name in (*_SILENCED, "hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        if self._files:
            setattr(model, _IGNORED, self._ignored)
        unmark(model.config)
        if self.pre_quantized and not self._files:
            raise ValueError(
                "a checkpoint of fxlathe loads from its folder, not from a state dict."
            )
        if self.pre_quantized:
            fill_from_checkpoint(
                model, self._files[0].parent, keeps_attention=self._keeps_attention
            )
        else:
            self._compress(model)
        stock.speed_up(model.eval())
        if self._device is not None:
            gpu.move(model, gpu.checked_device(self._device))

    def _compress(self, model: Any) -> None:
        from fxlathe._compress import compress
        from fxlathe.checkpoints.pretrained import fill_from_dense

        own = self.quantization_config.to_dict()
        new = fill_from_dense(model, self._files, self._conversions) if self._files else []
        heads = dict.fromkeys(map(glob.escape, new))  # They are there to be trained.
        options = {"weights": own["weights"], "hadamard": own["hadamard"]}
        compress(model, **options, overrides=own["overrides"] | heads)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True
