"""What must hold for every architecture. A check returns its figures, or raises."""

import contextlib
import copy
import tempfile
import warnings
from unittest import mock

import torch
import transformers

import fxlathe
from fxlathe.backends import pipeline
from fxlathe.compression.inputs import float_outputs
from fxlathe.compression.modules import packed_weights
from fxlathe.kernels.torch_private import TorchDispatchMode, tree_leaves

FLOAT_ERROR = 1e-5
INT8_ERROR = 0.05
NEW_TOKENS = 4

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "_grouped_mm", "grouped_mm_fallback"}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_COPIES = {"clone", "_to_copy", "index", "index_select"}


class Watch(TorchDispatchMode):
    """Notes, without the help of any pass, which weights an eager call multiplies by."""

    def __init__(self, model):
        super().__init__()
        matrices = [(name, p) for name, p in model.named_parameters() if p.dim() > 1]
        self.names = {p.untyped_storage(): name for name, p in matrices}
        self.multiplied, self.ops = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        self.ops.add(name)
        tensors = [each for each in tree_leaves(args) if type(each) in _PLAIN]
        read = [self.names.get(tensor.untyped_storage()) for tensor in tensors]
        if name in _PRODUCTS:
            # Of two parameters, the first is the input: a table of positions, say.
            factors = read[:2] if "grouped" in name else read[-2:]
            self.multiplied.update([each for each in factors if each][-1:])
        elif name in _COPIES and read and read[0] and result.dim() >= tensors[0].dim():
            self.names[result.untyped_storage()] = read[0]
        return result


def error(actual, expected):
    """The norm of the difference over the norm of `expected`, for the worst of the outputs."""
    pairs = zip(float_outputs(actual), float_outputs(expected), strict=True)
    return float(torch.stack([(a - e).norm() / e.norm() for a, e in pairs]).max())


def _within(limit, actual, expected):
    found = error(actual, expected)
    assert found <= limit, f"the error is {found:.2g}"
    return found


@contextlib.contextmanager
def _compiled(model, **options):
    """A compiled copy, which the backend has to be asked to lower."""
    torch.compiler.reset()
    with mock.patch.object(pipeline, "lower", wraps=pipeline.lower) as lower:
        yield fxlathe.compile(copy.deepcopy(model), **options)
    assert lower.called, "the backend did not run"


def _compressed(model, inputs, **options):
    return fxlathe.compress(copy.deepcopy(model), example_inputs=inputs, **options)


def _linear_bytes(model, inputs):
    """The size of each weight that the model multiplies by."""
    # With gradients on, torch's own layers keep off their fused paths.
    with Watch(model) as watch, torch.enable_grad():
        model(**inputs)
    return {name: model.get_parameter(name).nbytes for name in watch.multiplied}


def _rounded(actual, expected):
    found = _within(INT8_ERROR, actual, expected)
    assert found > FLOAT_ERROR, "nothing was rounded"
    return found


def lossless(model, inputs):
    """The backend with no options gives eager's outputs."""
    with _compiled(model) as compiled:
        return {"error": _within(FLOAT_ERROR, compiled(**inputs), model(**inputs))}


def int8(model, inputs):
    """The backend in int8 is close."""
    with _compiled(model, weights="int8") as compiled:
        return {"error": _rounded(compiled(**inputs), model(**inputs))}


def lowered(model, inputs):
    """Counts what `explain` finds on the kernels. The call that it makes has to be close too."""
    torch.compiler.reset()
    sizes = _linear_bytes(model, inputs)  # First, since RWKV's first call writes to its weights.
    expected, outputs = model(**inputs), []
    with (
        model.register_forward_hook(lambda module, args, output: outputs.append(output)),
        mock.patch("fxlathe._explain.route_of"),  # Its steps of generation would be noted too.
    ):
        report = fxlathe.explain(model, options={"weights": "int8"}, **inputs)
    _rounded(outputs[-1], expected)
    ours = [layer for layer in report.layers if layer.on_kernels]
    linears = [layer.name for layer in ours if layer.name in sizes]
    attentions = [layer for layer in report.layers if layer.kind == "attention"]
    return {
        "linears": [len(linears), len(sizes)],
        "ffns": sum(layer.kind.endswith(" down") for layer in ours),
        "stacks": sum(layer.kind == "experts" for layer in ours),
        "attentions": [sum(layer.on_kernels for layer in attentions), len(attentions)],
        "share": sum(sizes[name] for name in linears) / sum(sizes.values()),
        "graphs": report.graphs,
        "reasons": {layer.name: layer.reason for layer in report.layers if layer.reason},
    }


def compress(model, inputs):
    """`compress` is close, unpacks nothing as it runs, and survives `save` and `load`."""
    packed, sizes = _compressed(model, inputs), _linear_bytes(model, inputs)
    with Watch(packed) as watch:
        outputs = packed(**inputs)
    found = _within(INT8_ERROR, outputs, model(**inputs))
    assert not watch.ops & {"unpack", "unpack_stack"}, "a weight was unpacked"
    library = isinstance(model, transformers.PreTrainedModel)
    with tempfile.TemporaryDirectory() as folder:
        fxlathe.save(packed, folder)
        loaded = fxlathe.load(folder, None if library else copy.deepcopy(model).to("meta"))
        _within(0, loaded(**inputs), outputs)
    share = sum(sizes.get(name, 0) for name in packed_weights(packed)) / sum(sizes.values())
    return {"error": found, "share": share}


def _greedy(generate, inputs, **options):
    """The tokens, and each step's logits."""
    steps = []

    def note(ids, logits):
        steps.append(logits.nan_to_num(neginf=0))
        return logits

    prompt = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    tokens = generate(**prompt, **lengths, **options, do_sample=False, logits_processor=[note])
    return tokens, steps


def _check_generation(generate, model, inputs, **options):
    tokens, steps = _greedy(generate, inputs, **options)
    expected_tokens, expected_steps = _greedy(model.generate, inputs)
    assert torch.equal(tokens, expected_tokens), "the tokens differ from eager's"
    return _within(FLOAT_ERROR, steps, expected_steps)


def _generates(model):
    return getattr(model, "can_generate", bool)()


def planned(model, inputs):
    """Packed kernels and native plans lose nothing in `bf16`, which holds the weights exactly."""
    with _compiled(_compressed(model, inputs, weights="bf16")) as compiled:
        return {"error": _within(FLOAT_ERROR, compiled(**inputs), model(**inputs))}


def stock(model, inputs):
    """The compiled model's own `generate` gives eager's tokens."""
    if not _generates(model):
        return {}
    with _compiled(model, weights="bf16") as compiled:
        return {"error": _check_generation(compiled.generate, model, inputs), "generates": True}


def lean(model, inputs):
    """`fxlathe.generate` gives eager's tokens."""
    if not _generates(model) or model.config.is_encoder_decoder:
        return {}
    packed = _compressed(model, inputs, weights="bf16")

    def generate(**arguments):
        return fxlathe.generate(packed, **arguments)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("error", "fxlathe cannot store its plan")
        found = _check_generation(generate, model, inputs, kv_dtype="f32")
    plain = [str(each.message) for each in caught if "plain loop" in str(each.message)]
    return {"error": found, "loop": "plain" if plain else "plan", "reasons": plain}


CHECKS = {
    check.__name__: torch.no_grad()(check)
    for check in (lossless, int8, lowered, compress, planned, stock, lean)
}
