"""Texts, pictures and sounds for a small model of any class, in the forms that models take them."""

import inspect
import re
from collections.abc import Mapping

import torch
import transformers

from support.zoo.shrinking import SWITCH

_PICTURES = ("pixel_values", "image_pixel_values", "flattened_patches")
_SOUNDS = ("input_features", "audio_input_features", "input_values")
_SOUND_MASKS = (
    "input_features_mask",
    "feature_attention_mask",
    "input_values_mask",
    "padding_mask",
)
_MOST_PLACEHOLDERS, _SAMPLES = 300, 3200


def _text(batch, length):
    return torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(length))


def texts(model):
    """Each passes every window. The first two cross the switch, and the last starts beyond it."""
    ids, mask = _text(2, 9), (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    if model.config.is_encoder_decoder:
        padded = {"input_ids": ids * mask.flip(1), "attention_mask": mask.flip(1)}
        return [padded, {"input_ids": _text(1, 5)}] if model.main_input_name == "input_ids" else []
    alone = [{"input_ids": _text(1, SWITCH + 5)[:, :length]} for length in (1, 8, SWITCH + 5)]
    return [{"input_ids": ids * mask, "attention_mask": mask}, *alone]


def _takes(model):
    return inspect.signature(model.forward).parameters.keys()


def _setting(model, part, names, default=None):
    """From the config of the part for pictures or sounds, or else from the model's own."""
    configs = [x for name, x in vars(model.config).items() if re.search(part, name)]
    found = (
        getattr(each, name, None) for each in (*configs, model.config) for name in names.split()
    )
    value = next((each for each in found if isinstance(each, int | list | tuple)), default)
    return value[-1] if isinstance(value, list | tuple) else value


def _of_pictures(model, names, default=None):
    return _setting(model, "vision|vit|visual|encoder", names, default)


def _square(model):
    size = _of_pictures(model, "image_size", 16)
    size *= 2 if "spatial_merge_size" in vars(model.config) else 1
    return {
        "pixel_values": torch.randn(1, 3, size, size),
        "image_sizes": torch.tensor([[size] * 2]),
    }


def _tiles(model):
    square = _square(model)
    return square | {"pixel_values": square["pixel_values"][None]}


def _patches(model):
    frames = _of_pictures(model, "temporal_patch_size patch_temporal", 1)
    size = _of_pictures(model, "patch_size", 8) ** 2 * frames
    grid = {"image_grid_thw": torch.tensor([[1, 4, 4]]), "image_merge_sizes": torch.tensor([2])}
    return {"pixel_values": torch.randn(16, 3 * size), **grid}


def _cut_patches(model):
    size = _of_pictures(model, "patch_size", 8)
    return _patches(model) | {"pixel_values": torch.randn(16, 3, size, size)}


def _listed_patches(model):
    size = 3 * _of_pictures(model, "patch_size", 8) ** 2
    grid = {
        "spatial_shapes": torch.tensor([[4, 4]]),
        "pixel_attention_mask": torch.ones(1, 16).long(),
    }
    return {"pixel_values": torch.randn(1, 16, size), **grid}


def _processed(model):
    """What the model's own image processor makes, set to the small sizes."""
    from PIL import Image
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    kind = getattr(transformers, IMAGE_PROCESSOR_MAPPING_NAMES[model.config.model_type]["pil"])
    side, patch = _of_pictures(model, "image_size", 32), _of_pictures(model, "patch_size", 8)
    small = {"size": side, "crop_size": side, "max_image_size": side, "patch_size": patch}
    small |= {"max_soft_tokens": 70, "max_patches": 4, "tile_size": side, "scale_resolution": 64}
    settings = {"image_grid_pinpoints": getattr(model.config, "image_grid_pinpoints", None)}
    for name, value in small.items():
        usual = getattr(kind, name, None)
        if usual is not None:
            settings[name] = dict.fromkeys(usual, value) if isinstance(usual, dict) else value
    picture = Image.fromarray(torch.randint(256, (side, side, 3), dtype=torch.uint8).numpy())
    process = kind(**{name: x for name, x in settings.items() if x is not None})
    made = process(picture, return_tensors="pt")
    if not isinstance(made, Mapping):
        return {"pixel_values": made}
    # A mask over the patches would pass for the text's. A whole processor drops it too.
    return {name: value for name, value in made.items() if name != "attention_mask"}


def _spectrum(model):
    names = "num_mel_bins input_feat_per_channel feature_projection_input_dim input_feat_size "
    part, names = "audio|encoder|speech|sound", names + "input_dim feature_size input_size"
    frames = 2 * _setting(model, part, "max_source_positions", 50)
    features = torch.randn(1, _setting(model, part, names, 128), frames)
    return {"input_features": features} | dict.fromkeys(_SOUND_MASKS, torch.ones(1, frames).long())


def _frames(model):
    found = _spectrum(model)
    masks = dict.fromkeys(_SOUND_MASKS, found["padding_mask"].bool())
    return masks | {"input_features": found["input_features"].mT.contiguous()}


def _wave(model):
    masks = dict.fromkeys(_SOUND_MASKS, torch.ones(1, _SAMPLES).long())
    return {"input_values": torch.randn(1, _SAMPLES), **masks}


def _channels(model):
    return _wave(model) | {"input_values": torch.randn(1, 1, _SAMPLES)}


_OF_PICTURES = {"patches": _patches, "cut patches": _cut_patches, "processed": _processed}
_OF_PICTURES |= {"square": _square, "tiles": _tiles, "listed patches": _listed_patches}
_OF_SOUNDS = {"spectrum": _spectrum, "frames": _frames, "wave": _wave, "channels": _channels}


def forms_for(model):
    """For pictures and for sounds, if the model takes them, the forms that are worth a try."""
    takes = _takes(model)
    pictures = [*_OF_PICTURES][0 if "image_grid_thw" in takes else 2 :]
    sounds = [*_OF_SOUNDS][
        0 if "input_features" in takes else 2 : 4 if "input_values" in takes else 2
    ]
    return [x for x in (pictures * any(name in takes for name in _PICTURES), sounds) if x]


def medium_of(inputs):
    return (
        "picture" if inputs.keys() & _PICTURES else "sound" if inputs.keys() & _SOUNDS else "text"
    )


def placeholder(model, form):
    medium = "image" if form in _OF_PICTURES else "audio"
    return _setting(model, "^$", f"{medium}_token_id {medium}_token_index")


def counts_after(model, failure):
    """Numbers of placeholders to try. An error about them usually names the right one."""
    width = getattr(model.config.get_text_config(), "hidden_size", 1)
    numbers = [int(each) for each in re.findall(r"\b\d+\b", str(failure))]
    numbers += [each // width for each in numbers if each % width == 0]
    named = numbers if re.search("token|placeholder|broadcast", str(failure)) else []
    return [each for each in dict.fromkeys([*named[::-1], 1]) if 0 < each <= _MOST_PLACEHOLDERS][:3]


def with_media(model, form, count, seed=0):
    """A prompt with a picture or a sound, and `count` placeholders for it if the model has them."""
    torch.manual_seed(seed)
    takes, config = _takes(model), model.config
    inputs = {
        name: x for name, x in (_OF_PICTURES | _OF_SOUNDS)[form](model).items() if name in takes
    }
    if config.is_encoder_decoder and (model.main_input_name != "input_ids" or form in _OF_SOUNDS):
        return inputs
    ids, token = _text(1, count + 8), placeholder(model, form)
    kinds = torch.zeros_like(ids)
    if token is not None:
        ids[:, 2 : 2 + count], kinds[:, 2 : 2 + count] = token, 1 if form in _OF_PICTURES else 3
        start = "vision_start_token_id" if form in _OF_PICTURES else "audio_start_token_id"
        ids[:, 1] = getattr(config, start, None) or 3
    marks = {name: kinds for name in ("mm_token_type_ids", "token_type_ids") if name in takes}
    marks |= {"qformer_input_ids": _text(1, 3)} if "qformer_input_ids" in takes else {}
    if "image_attention_mask" in takes and "pixel_values" in inputs:
        marks["image_attention_mask"] = ids.new_ones(*ids.shape, 1)
    if "image_embeds_position_mask" in takes:
        marks["image_embeds_position_mask"] = kinds.index_fill(1, torch.arange(2, 6), 1)
    if "cross_attention_mask" in takes and form in _OF_PICTURES:
        marks["cross_attention_mask"] = ids.new_ones(*ids.shape, 1, inputs["pixel_values"].shape[2])
    return {"input_ids": ids, **marks, **inputs}
