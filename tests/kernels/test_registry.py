"""What holds for every registered op, and for the public functions that reach native code."""

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.testing import assert_close

import fxlathe
from fxlathe.formats import nuq, sfp
from fxlathe.kernels import native
from fxlathe.kernels.library import DEFINITIONS
from fxlathe.sharding_prop.groups import register
from support.op_samples import LAYOUTS, SAMPLES, misaligned, registered_ops, spoilt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REFUSALS = (ValueError, TypeError, LookupError, RuntimeError)


@pytest.fixture(scope="module")
def group():
    """Of this process alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield register(dist.group.WORLD)
    dist.destroy_process_group()


@pytest.fixture(params=SAMPLES)
def calls(request, group):
    assert request.param in registered_ops()
    op = getattr(torch.ops.fxlathe, request.param).default
    return [(op, arguments) for arguments in SAMPLES[request.param](group)]


def replaced(arguments, index, value):
    """With copies of the other tensors, since an op may write to them."""
    copies = [x.detach().clone() if isinstance(x, Tensor) else x for x in arguments]
    return [*copies[:index], value, *copies[index + 1 :]]


def outcome(function, arguments):
    try:
        return function(*arguments)
    except REFUSALS as error:
        return error


@pytest.mark.heavy
def test_every_op_has_samples():
    assert registered_ops() == sorted(SAMPLES)


@pytest.mark.heavy
def test_opcheck(calls):
    # The samples of one op differ in their kernel, which the costly checks of tracing do not see.
    assert set(torch.library.opcheck(*calls[0]).values()) == {"SUCCESS"}
    for call in calls[1:]:
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        assert set(torch.library.opcheck(*call, test_utils=checks).values()) == {"SUCCESS"}


def test_strides_and_alignment_change_nothing(calls):
    for op, arguments in calls:
        for index, x in enumerate(arguments):
            for layout in LAYOUTS if isinstance(x, Tensor) else ():
                plain, moved = (
                    replaced(arguments, index, f(x.detach())) for f in (torch.clone, layout)
                )
                assert_close(op(*moved), op(*plain), rtol=0, atol=0)
                assert not isinstance(plain[0], Tensor) or torch.equal(moved[0], plain[0])


def test_a_spoilt_argument_is_refused_or_gives_what_the_definition_does(calls):
    refused = 0
    for op, arguments in calls:
        for index, argument in enumerate(arguments):
            for value in spoilt(argument):
                result = outcome(op, replaced(arguments, index, value))
                case = f"{op}, argument {index}: {type(value)} {getattr(value, 'shape', value)}"
                if isinstance(result, Exception):
                    refused += 1
                elif isinstance(value, FakeTensor) or getattr(value, "is_meta", False):
                    assert result is None or isinstance(result, FakeTensor) or result.is_meta, case
                elif op in DEFINITIONS:
                    expected = outcome(DEFINITIONS[op], replaced(arguments, index, value))
                    if isinstance(expected, Tensor):  # aten lacks some ops for 8-bit floats.
                        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), (
                            case
                        )
                    else:
                        assert not isinstance(expected, ValueError | TypeError), case
    assert refused


def attend_twice(x, mask):
    layer = fxlathe.nn.MultiHeadAttention(8, 2, need_weights=False).eval()
    cache = fxlathe.nn.MhaCache()
    layer(torch.ones(2, 1, 8), cache=cache)
    return layer(x, mask_pad=mask, cache=cache)[0]


def compressing(weight, format):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return fxlathe.compress(layer, weights=format)(torch.ones(40))


PUBLIC = {
    "hadamard_transform": lambda x: (fxlathe.hadamard_transform, x, 8),
    "sfp.encode": lambda x: (sfp.encode, x),
    "sfp.decode": lambda x: (sfp.decode, sfp.encode(x)),
    "nuq.encode": lambda x: (nuq.encode, x),
    "nuq.decode": lambda x: (nuq.decode, nuq.encode(x), [2, 40]),
    "compress to int4": lambda x: (lambda weight: compressing(weight, "int4"), x),
    "compress to nuq": lambda x: (lambda weight: compressing(weight, "nuq"), x),
    "a compressed linear": lambda x: (fxlathe.compress(nn.Linear(40, 3)), x),
    "a compressed embedding": lambda x: (fxlathe.compress(nn.Embedding(2, 8)), x.long()),
    "MultiHeadAttention": lambda x: (attend_twice, x.view(2, 5, 8), torch.rand(2, 6) < 0.3),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_functions_refuse_a_spoilt_argument_or_read_only_its_values(name):
    function, *arguments = PUBLIC[name](torch.rand(2, 40))

    def call(index, value):
        torch.manual_seed(0)
        return outcome(function, replaced(arguments, index, value))

    for index, argument in enumerate(arguments):
        before, refused = call(index, argument), 0
        for value in spoilt(argument):
            result, case = call(index, value), f"argument {index}: {getattr(value, 'shape', value)}"
            if isinstance(result, Exception):
                refused += 1
            elif isinstance(value, FakeTensor) or getattr(value, "is_meta", False):
                assert isinstance(result, FakeTensor) or result.is_meta, case
            elif isinstance(value, Tensor):  # Elsewhere in memory, it has other neighbours.
                elsewhere = call(index, misaligned(value.to_dense()))
                assert_close(result, elsewhere, equal_nan=True, msg=f"{case}: {{}}".format)
        assert refused, f"argument {index}"
        assert torch.equal(call(index, argument), before)


def test_a_tensor_without_memory_never_reaches_a_kernel():
    freed, codes = torch.ones(64), torch.empty(64, dtype=torch.uint8)
    flag = torch.zeros(1, dtype=torch.int32)
    freed.untyped_storage().resize_(0)
    for x in (freed, torch.ones(64, device="meta")):
        with pytest.raises(ValueError, match="without values"):
            native.run("sfp_encode", x=x, codes=codes, out_of_range=flag, count=64, type=x.dtype)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.heavy
def test_tangents_agree_with_the_backward_pass(calls):
    """For any `t` and `g`, `g . (J t)` is `(g J) . t`."""
    for op, arguments in (call for call in calls if call[0] in DEFINITIONS):
        for index, x in enumerate(arguments):
            if isinstance(x, Tensor) and x.requires_grad and x.dtype == torch.float32:

                def function(x, op=op, arguments=arguments, index=index):
                    return op(*replaced(arguments, index, x))

                t, y = torch.randn_like(x), function(x)
                (pulled,) = torch.autograd.grad(y, x, g := torch.randn_like(y))
                pushed = torch.func.jvp(function, (x.detach(),), (t,))[1]
                assert_close((g * pushed).sum(), (pulled * t).sum(), rtol=1e-3, atol=1e-3)
                assert_close(torch.func.vjp(function, x.detach())[1](g)[0], pulled)


def test_an_op_tells_torch_what_it_reads_from_what_it_writes(calls):
    """A lazy clone shares its memory until torch is asked for an address to write to."""
    for op, arguments in calls:
        twins = replaced(arguments, 0, arguments[0])
        before = [x.clone() if isinstance(x, Tensor) else x for x in twins]
        lazy = [torch._lazy_clone(x.detach()) if isinstance(x, Tensor) else x for x in twins]
        op(*lazy)
        for x, twin, old, formal in zip(lazy, twins, before, op._schema.arguments, strict=False):
            if isinstance(x, Tensor):
                assert_close(twin, old, rtol=0, atol=0, equal_nan=True)
                assert formal.is_write or torch._C._is_cow_tensor(x), f"{op}: {formal.name}"
