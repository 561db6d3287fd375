"""Reads a packed weight, a step of 32 columns at a time. docs/formats.md gives its bytes.

`W` is a `Packing`, and `data` the weight's buffer. `row` and `step` broadcast to any shape.
"""

import triton
import triton.language as tl
from fxlathe.kernels.triton.rowwise import log2


@triton.jit
def _instruction(TEXT: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Adds the four products of two words' signed bytes."""
    return _instruction("dp4a.s32.s32 $0, $1, $2, $3;", a, b, total)


@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    return _instruction("prmt.b32 $0, $1, $2, $3;", low, high, nibbles)


@triton.jit
def _by_top_bits(nibbles: tl.tensor, clear: tl.tuple, otherwise: tl.tuple) -> tl.tuple:
    """For each of eight nibbles, its byte of one of two pairs of words."""
    picks = (nibbles >> 1) & 0x44444444 | 0x32103210
    return (
        _pick_bytes(clear[0], otherwise[0], picks),
        _pick_bytes(clear[1], otherwise[1], picks >> 16),
    )


@triton.jit
def _looked_up(word: tl.tensor, table: tl.tuple, AT: tl.constexpr = 0) -> tl.tuple:
    """The bytes of a table of four words that a word's eight nibbles name, lowest first."""
    entries, low, high = word & 0x77777777, (), ()
    for half in tl.static_range(2):
        low = low + (_pick_bytes(table[AT], table[AT + 1], entries >> 16 * half),)
        high = high + (_pick_bytes(table[AT + 2], table[AT + 3], entries >> 16 * half),)
    return _by_top_bits(word, low, high)


@triton.jit
def _turned(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Rotated toward its low end."""
    unsigned = word.to(tl.uint32, bitcast=True)
    return (unsigned >> BITS % 32 | unsigned << -BITS % 32).to(tl.int32, bitcast=True)


@triton.jit
def _merged(MASK: tl.constexpr, where_set: tl.tensor, elsewhere: tl.tensor) -> tl.tensor:
    return elsewhere ^ ((where_set ^ elsewhere) & MASK)


@triton.jit
def _trellis_words(lines: tl.tuple, table: tl.tuple, AT: tl.constexpr) -> tl.tuple:
    """Quads 2 * AT and the next, of the ring that the lines hold."""
    if len(lines) == 4:
        parities = _turned(lines[(AT + 2) % 4], (AT + 2) // 4 * 4)
        parities ^= _turned(lines[(AT + 1) % 4], (AT + 1) // 4 * 4)
        parities ^= _turned(lines[(AT + 2) % 4], (AT + 2) // 4 * 4 + 28)
        words = _by_top_bits(
            parities, _looked_up(lines[AT], table), _looked_up(lines[AT], table, 4)
        )
    else:
        parities = _turned(lines[0], 1) ^ lines[0] ^ _turned(lines[0], 29)
        if len(lines) == 5:
            high, low = lines[1 + AT], lines[0] << 3 - AT
            even = _by_top_bits(low, _looked_up(high, table), _looked_up(high, table, 4))
            odd = _by_top_bits(low, _looked_up(high, table, 8), _looked_up(high, table, 12))
            words = _by_top_bits(_turned(parities, AT + 30), even, odd)
        else:
            pairs = _merged(0x55555555, lines[0] >> AT % 2, _turned(parities, AT % 2))
            high = lines[1 + AT % 2] if len(lines) == 3 else lines[1] >> AT % 2
            indices = _merged(0x33333333, pairs >> AT // 2 * 2, high << 2 - AT // 2 * 2)
            words = _looked_up(indices, table)
    return words


@triton.jit
def _four_words(first: tl.tensor, live: tl.tensor) -> tl.tuple:
    """In one load."""
    words = tl.load(tl.expand_dims(first, -1) + tl.arange(0, 4), tl.expand_dims(live, -1), 0)
    even, odd = tl.split(tl.reshape(words, first.shape + (2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def _stream_words(
    data: tl.tensor, row: tl.tensor, step: tl.tensor, live: tl.tensor, W: tl.constexpr
) -> tl.tuple:
    """NUQ's groups are a table of 4 words and 8 steps of 4."""
    at = row.to(tl.int64) * W.steps + step
    group = data.to(tl.pointer_type(tl.int32)) + (at >> 3) * 36
    table, nibbles = _four_words(group, live), _four_words(group + 4 + (at & 7) * 4, live)
    words = ()
    for i in tl.static_range(4):
        words = words + _looked_up(nibbles[i], table)
    return words


@triton.jit
def _panel_words(
    data: tl.tensor, row: tl.tensor, step: tl.tensor, live: tl.tensor, W: tl.constexpr
) -> tl.tuple:
    start = (row // 16).to(tl.int64) * (W.steps * W.lines * 16) + row % 16
    first = data.to(tl.pointer_type(tl.int32)) + start + step * (W.lines * 16)
    lines, words = (), ()
    for i in tl.static_range(W.lines):
        lines = lines + (tl.load(first + 16 * i, live, 0),)
    if W.table_words > 0:
        table = ()
        for i in tl.static_range(W.table_words):
            table = table + (tl.full((), W.table[i], tl.int32),)
        for i in tl.static_range(4):
            if W.trellis:
                words = words + _trellis_words(lines, table, i)
            else:
                words = words + _looked_up(lines[i], table)
    elif W.lines < 8:
        for quad in tl.static_range(8):
            codes = tl.full((), 0, tl.int32)
            for i in tl.static_range(W.lines):
                codes = codes | _moved(
                    lines[i], W.shifts[quad * W.lines + i], W.masks[quad * W.lines + i]
                )
            # From a code to its level in two's complement, with no borrow between the bytes.
            words = words + ((codes + (128 + W.lowest) * 0x01010101) ^ -0x7F7F7F80,)
    else:
        words = lines
    return words


@triton.jit
def _moved(line: tl.tensor, DOWN: tl.constexpr, MASK: tl.constexpr) -> tl.tensor:
    return (line >> DOWN if DOWN >= 0 else line << -DOWN) & MASK


@triton.jit
def words_of(
    data: tl.tensor, row: tl.tensor, step: tl.tensor, live: tl.tensor, W: tl.constexpr
) -> tl.tuple:
    """A step as words of four levels or SFP codes, or of two bfloat16. See `in_stored_order`."""
    if W.kind == "nuq":
        words = _stream_words(data, row, step, live, W)
    else:
        words = _panel_words(data, row, step, live, W)
    return words


@triton.jit
def _stacked(parts: tl.tuple) -> tl.tensor:
    """Along new last axes of size 2, in order."""
    for _ in tl.static_range(log2(len(parts))):
        joined = ()
        for i in tl.static_range(len(parts) // 2):
            joined = joined + (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = joined
    return parts[0]


@triton.jit
def value_in(word: tl.tensor, AT: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """A level as int8, or a float without its scale."""
    if W.rounds_inputs:
        value = (word >> 8 * AT).to(tl.int8)
    elif W.kind == "bf16":
        value = (word & -0x10000 if AT else word << 16).to(tl.float32, bitcast=True)
    else:
        size, sign = word >> 8 * AT & 0x7F, word << 24 - 8 * AT & -0x80000000
        bits = tl.where(size > 0, (0x340 + size + tl.minimum(size, 64)) << 20, 0)
        value = (bits | sign).to(tl.float32, bitcast=True)
    return value


@triton.jit
def values_of(
    data: tl.tensor, row: tl.tensor, step: tl.tensor, live: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """Each `value_in` the steps, so that the last axis is 32 times as long."""
    words = words_of(data, row, step, live, W)
    shape: tl.constexpr = words[0].shape[:-1] + (32 * words[0].shape[-1],)
    word, parts = _stacked(words), ()
    for i in tl.static_range(32 // len(words)):
        parts = parts + (value_in(word, i, W),)
    values = _stacked(parts)
    return tl.reshape(values, shape)


@triton.jit
def in_stored_order(x: tl.tensor, W: tl.constexpr, BACK: tl.constexpr = False) -> tl.tensor:
    """A line's nibbles decode as columns 0, 4, 1, 5, 2, 6, 3, 7, so activations follow them."""
    if W.table_words > 0:
        quads = tl.reshape(x, (x.numel // 8, 4, 2) if BACK else (x.numel // 8, 2, 4))
        x = tl.reshape(tl.permute(quads, (0, 2, 1)), x.shape)
    return x


@triton.jit
def _after_codes(data: tl.tensor, rows: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return data + tl.cast(tl.cdiv(rows, 16), tl.int64) * W.panel_bytes


@triton.jit
def scale_of(
    data: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    W: tl.constexpr,
    ZERO: tl.constexpr = False,
) -> tl.tensor:
    """The scale or the zero point of a step's group, in a weight of so many `rows`."""
    scales = _after_codes(data, rows, W).to(tl.pointer_type(W.scale_type))
    group = row // 16 * W.groups + step // (W.steps // W.groups)
    at = (group * (1 + W.zeros) + ZERO) * 16 + row % 16
    return tl.load(scales + at, live, 0.0).to(tl.float32)


@triton.jit
def whole_scale(data: tl.tensor, rows: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """The one scale of a float format."""
    return tl.load(_after_codes(data, rows, W).to(tl.pointer_type(tl.float32)))


@triton.jit
def channels_of(data: tl.tensor, rows: tl.tensor, column: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Each column's factor, or in an ordered grid its input. Past the end, one that is no input."""
    scales = tl.cdiv(tl.cdiv(rows, 16) * W.panel_scale_bytes, 64) * 64
    start, live = _after_codes(data, rows, W) + scales, column < 32 * W.steps
    if W.ordered:
        # Unsigned, so that one comparison keeps a damaged order within the row.
        channels = tl.load(start.to(tl.pointer_type(tl.uint32)) + column, live, W.cols)
    else:
        factors = tl.load(start.to(tl.pointer_type(tl.bfloat16)) + column, live, 0.0)
        channels = factors.to(tl.float32)
    return channels
