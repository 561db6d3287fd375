"""Packed copies follow the weights, and no model ever sees another's."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fxlathe
from fxlathe.backends import store, writes
from support.backend import Broken, Mlp, Stack, TinyLm, compressed, error, stored, tiny_llama

pytestmark = pytest.mark.filterwarnings("error:fxlathe")


def by_torch(model, **options):
    model.compile(backend="fxlathe", options=options)
    return model


def check(spy, model, x, linears=2):
    assert torch.equal(spy.call(model, x, linears=linears), compressed(model)(x))


@pytest.mark.parametrize("compile", [by_torch, fxlathe.compile])
def test_two_models_called_a_b_a(spy, compile):
    a, b, x = compile(Mlp(), weights="int8"), compile(Mlp(), weights="int8"), torch.randn(3, 32)
    for model in (a, b, a):
        check(spy, model, x)
    assert len(spy.graphs) == (1 if compile is by_torch else 2)


@pytest.mark.parametrize("compile", [by_torch, fxlathe.compile])
def test_layers_compiled_one_by_one(spy, compile):
    model, x = Stack([Mlp() for _ in range(3)]), torch.randn(3, 32)
    for layer in model.layers:
        compile(layer, weights="int8")
    check(spy, model, x, linears=6)


def test_a_new_model_at_the_address_of_a_deleted_one(spy):
    x = torch.randn(3, 32)
    for _ in range(4):
        check(spy, by_torch(Mlp(), weights="int8"), x)
        gc.collect(1)


def through_bfloat16(model):
    model.bfloat16().float()


def transpose_in_place(model):
    model.up.weight.data = model.up.weight.data.t()


def in_inference_mode(model):
    with torch.inference_mode():
        model.up.weight.add_(0.1)


def step_optimiser(model, optimiser=torch.optim.SGD, **settings):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimiser(model.parameters(), lr=0.1, **settings).step()


UPDATES = {
    "load": lambda model: model.load_state_dict(Mlp(32, 32).state_dict()),
    "load_assign": lambda model: model.load_state_dict(Mlp(32, 32).state_dict(), assign=True),
    "in_place": lambda model: model.down.weight.mul_(-1),
    "through_a_view": lambda model: model.up.weight[3].zero_(),
    "through_the_state_dict": lambda model: model.state_dict()["up.weight"].neg_(),
    "new_data": lambda model: setattr(model.up.weight, "data", torch.randn(32, 32)),
    "new_parameter": lambda model: setattr(model.up, "weight", nn.Parameter(torch.randn(32, 32))),
    "new_layer": lambda model: setattr(model, "up", nn.Linear(32, 32)),
    "through_bfloat16": through_bfloat16,
    "transposed": transpose_in_place,
    "in_inference_mode": in_inference_mode,
    "optimiser": step_optimiser,
    "fused_optimiser": lambda model: step_optimiser(model, torch.optim.AdamW, fused=True),
    "through_data": lambda model: model.up.weight.data[3].zero_(),
    "through_numpy": lambda model: model.up.weight.detach().numpy()[3].fill(0),
    "through_dlpack": lambda model: np.from_dlpack(model.up.weight.detach())[3].fill(0),
    "through_the_storage": lambda model: model.up.weight.untyped_storage().fill_(0),
}


@pytest.mark.parametrize("update", UPDATES)
def test_the_next_call_uses_new_weights(spy, update):
    model, x = by_torch(Mlp(32, 32), weights="int8"), torch.randn(3, 32)
    before = spy.call(model, x, linears=2)
    UPDATES[update](model)
    check(spy, model, x)
    assert not torch.equal(model(x), before)
    assert len(stored(model)) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_to_dtype(spy, dtype):
    model, x = fxlathe.compile(Mlp(), weights="int8"), torch.randn(3, 32)
    check(spy, model, x)
    y = spy.call(model.to(dtype), x.to(dtype), linears=2)
    fresh = fxlathe.compile(copy.deepcopy(model), weights="int8")
    assert y.dtype == dtype
    assert torch.equal(y, fresh(x.to(dtype)))
    assert torch.equal(stored(model)[0], compressed(model).up.weight_packed)
    assert len(stored(model)) == 2


def array_taken_before(folder):
    weight = torch.randn(8, 8)
    return weight, weight.numpy()


def made_from_an_array(folder):
    array = np.ones((8, 8), np.float32)
    return torch.from_numpy(array), array


def mapped(folder):
    safetensors.torch.save_file({"w": torch.randn(8, 8)}, folder / "w.safetensors")
    weight = safetensors.torch.load_file(folder / "w.safetensors")["w"].detach()
    return weight, None


def mapped_with_an_array(folder):
    weight, _ = mapped(folder)
    return weight, weight.numpy()


def shared_with_another_process(folder):
    weight = torch.from_file(str(folder / "shared"), shared=True, size=64).view(8, 8).detach()
    return weight, np.memmap(folder / "shared", np.float32, shape=(8, 8))


def part_of_a_flat_buffer(folder):
    return torch.randn(4, 8, 16)[1, :, ::2], None


def made_in_inference_mode(folder):
    with torch.inference_mode():
        return torch.randn(8, 8), None


@pytest.mark.parametrize(
    "make",
    [
        array_taken_before,
        made_from_an_array,
        mapped,
        mapped_with_an_array,
        shared_with_another_process,
        part_of_a_flat_buffer,
        made_in_inference_mode,
    ],
)
@torch.inference_mode()
def test_each_of_two_caches_sees_one_changed_value_in_any_memory(tmp_path, make):
    with torch.inference_mode(False):
        weight, array = make(tmp_path)
    caches = store.WeightCache(), store.WeightCache()

    def copies():
        return [cache.get("copy", [weight], weight.clone) for cache in caches]

    for value in (5.0, 6.0):
        before = copies()
        weight.data_ptr()  # A false alarm.
        assert list(map(id, copies())) == list(map(id, before))
        (weight.data if array is None else array)[7, 7] = value
        assert [copy[7, 7] for copy in copies()] == [value, value]


def test_calls_read_no_dense_weight_of_a_model_that_was_left_in_its_file(
    spy, tmp_path, monkeypatch
):
    tiny_llama().save_pretrained(tmp_path)
    model = type(tiny_llama()).from_pretrained(tmp_path).model.layers[0].mlp
    model.up_proj.weight.detach().numpy()  # An array that is gone can do no harm.
    fxlathe.compile(model, weights="int8")
    x = torch.randn(3, 32)
    before = [spy.call(model, x, linears=3) for _ in range(2)]
    monkeypatch.setattr(writes, "checksums", None)
    assert torch.equal(spy.call(model, x, linears=3), before[0])


def test_weights_that_each_call_has_to_read_get_a_warning():
    weight, cache = torch.from_numpy(np.zeros(9 << 20, np.float32)), store.WeightCache()
    cache.get("key", [weight], object)
    with pytest.warns(UserWarning, match="reads some weights whole on each call"):
        cache.get("key", [weight], object)


def test_merging_an_adapter(spy):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["up"], init_lora_weights=False)
    model, x = peft.get_peft_model(Mlp(), config), torch.randn(3, 32)
    expected = model(x)
    fxlathe.compile(model, weights="int8")(x)
    model.merge_adapter()
    assert error(spy.call(model, x, linears=2), expected) < 0.03


@pytest.mark.parametrize("wrapped", [False, True])
def test_refresh_packs_again(spy, wrapped):
    model, x = Mlp(), torch.randn(3, 32)
    compiled = torch.compile(model, backend="fxlathe", options={"weights": "int8"})
    before = spy.call(compiled, x, linears=2)
    fxlathe.refresh(compiled if wrapped else model)
    assert not stored(model)
    assert torch.equal(spy.call(compiled, x, linears=2), before)


@pytest.mark.parametrize("contiguous", [True, False])
@torch.inference_mode()
def test_weights_made_in_inference_mode(spy, contiguous):
    model, x = fxlathe.compile(Mlp(), weights="int8"), torch.randn(3, 32)
    if not contiguous:
        model.down.weight = nn.Parameter(torch.randn(64, 32).t())
    assert model.up.weight.is_inference()
    check(spy, model, x)
    copies = stored(model)
    check(spy, model, x)
    assert list(map(id, stored(model))) == list(map(id, copies))
    model.load_state_dict({"down.weight": torch.randn(32, 64)}, strict=False)
    check(spy, model, x)


def test_a_weight_that_the_model_writes_stays_live(spy):
    class Decaying(Mlp):
        def forward(self, x):
            self.up.weight.mul_(0.5)
            return super().forward(x)

    model, x = Decaying(), torch.randn(3, 32).round()
    for tensor in model.up.parameters():  # Its sums are then exact, in any kernel's order.
        tensor.data = (tensor.data * 64).round() / 64
    twin = compressed(model, overrides={"up.weight": None})
    fxlathe.compile(model, weights="int8")
    for _ in range(2):
        assert torch.equal(spy.call(model, x, linears=1), twin(x))


def test_all_graphs_share_one_copy_which_dies_with_the_model(spy):
    model = by_torch(TinyLm(), weights="int4")
    for shape in ((5,), (1, 5), (1, 1, 5)):
        spy.call(model, torch.randint(50, shape), linears=3)
    assert len(spy.graphs) == spy.kernels["round_groups"] == len(stored(model)) == 3

    held = [weakref.ref(tensor) for tensor in (*stored(model), *model.parameters())]
    dense = model.state_dict()  # Someone else's hold on the dense values keeps nothing of ours.
    del model
    gc.collect()
    assert [reference() for reference in held] == [None] * len(held)
    assert len(dense) == 5


@pytest.mark.parametrize("make", [Mlp, Broken, lambda: nn.Linear(32, 32)])
def test_deleting_a_model_frees_its_copies(spy, make):
    model = fxlathe.compile(make(), weights="int8")
    model(torch.randn(3, 32))
    held = [weakref.ref(each) for each in (model, *stored(model))]
    assert len(held) > 1
    del model
    gc.collect()
    assert [reference() for reference in held] == [None] * len(held)


def test_an_update_frees_the_copy_that_other_graphs_hold(spy):
    model = fxlathe.compile(Mlp(), weights="int8")
    model(torch.randn(32))
    old = [weakref.ref(tensor) for tensor in stored(model)]
    model.load_state_dict(Mlp().state_dict())
    check(spy, model, torch.randn(2, 3, 32))
    assert [reference() for reference in old] == [None, None]


def test_a_deep_copy_never_runs_the_original(spy):
    model, x = fxlathe.compile(Mlp(), weights="int8"), torch.randn(3, 32)
    check(spy, model, x)
    twin = copy.deepcopy(model)
    twin.down.weight.zero_()
    assert not twin(x).any()
    check(spy, model, x)


def test_eight_threads_call_one_model(spy):
    model, inputs = fxlathe.compile(Mlp(), weights="int8"), torch.randn(8, 3, 32).unbind()

    @torch.no_grad()
    def run(x):
        return [model(x.clone()) for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, inputs))
    assert spy.kernels["round_groups"] == 2
    assert spy.runs > 0
    twin = compressed(model)
    assert all(torch.equal(y, twin(x)) for x, ys in zip(inputs, results, strict=True) for y in ys)
