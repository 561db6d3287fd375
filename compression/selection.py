"""Which format each weight gets, from the options and from its part in the model."""

from torch import Tensor

from fxlathe.compression.options import Options
from fxlathe.compression.sources import Weight
from fxlathe.formats.layout import Layout

_SIDE_TABLES_SHARE = 0.03
_COLOURS = 4


def vocabularies(weights: list[Weight]) -> list[Weight]:
    """The embeddings and, unless one is tied, the head: it has a row for each row of a table."""
    tables = [weight for weight in weights if weight.looked_up]
    if not tables or any(table.multiplied for table in tables):
        return tables
    rows = max(len(table.parameter) for table in tables)
    heads = [w for w in weights if not w.looked_up and w.values().shape[-2] == rows]
    return tables + heads[-1:]


def choose_layouts(weights: list[Weight], options: Options) -> dict[Weight, Layout]:
    """The layouts that `weights=` and `overrides=` ask for."""
    wide = vocabularies(weights)
    formats = {w: options.format_for(w.names, vocabulary=w in wide) for w in weights}
    for frail in (*_side_tables(weights), *(w for w in weights if reads_pixels(w.parameter))):
        if formats[frail] and options.override_for(frail.names) is None:
            formats[frail] = "bf16"
    return {w: w.layout(format, options.rotate) for w, format in formats.items() if format}


def reads_pixels(parameter: Tensor) -> bool:
    """Whether it is a patch embedding, which in int8 would add as much error as all other layers.

    Its filters cancel most of a patch, and rounding errors do not cancel with it.
    """
    return parameter.dim() > 3 and parameter.shape[1] <= _COLOURS


def _side_tables(weights: list[Weight]) -> list[Weight]:
    """The tables beside the largest, such as of positions, if together they are small.

    Their error can drown the features that they are added to, and narrowing them saves no time.
    """
    tables = sorted((w for w in weights if w.looked_up), key=lambda w: w.parameter.numel())
    side = [table for table in tables[:-1] if not table.multiplied]
    size, total = (sum(w.parameter.numel() for w in some) for some in (side, weights))
    return side if size <= _SIDE_TABLES_SHARE * total else []
