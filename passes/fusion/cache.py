"""Lets attention read a KV cache where it lies, and the rotary embedding write into it."""

from torch import fx

from fxlathe.kernels.attention import attention
from fxlathe.kernels.cache import extend_cache
from fxlathe.passes.driver import rule
from fxlathe.passes.fusion.nodes import call_like, fused_op, require, require_kernel
from fxlathe.passes.fusion.rowwise import rotary
from fxlathe.passes.values import argument

append_to_cache = fused_op(
    "append_to_cache(Tensor(a!) cache, Tensor(b!)? scales, Tensor new, SymInt length, bool is_key, "
    "Tensor? cos, Tensor? sin) -> Tensor"
)
"""`extend_cache` without the copy that it returns. Only attention's kernel can read its result."""


def _appending(node: fx.Node) -> fx.Node:
    names = ("cache", "scales", "new", "length", "is_key")
    cache, scales, new, length, is_key = (argument(node, name) for name in names)
    steady = not any(each.meta.get("written") for each in new.all_input_nodes)
    rotates = new.target is rotary and scales is None and len(new.users) == 1 and steady
    new, cos, sin = new.args if rotates else (new, None, None)
    return call_like(node, append_to_cache, cache, scales, new, length, is_key, cos, sin)


@rule(extend_cache)
def fuse_cache(node: fx.Node) -> fx.Node:
    """Keys and values have to be read alike, and by a kernel: torch would need the copies."""
    for user in list(node.users):
        others = (argument(user, name) for name in ("q", "mask", "bias", "sinks"))
        require(user.target is attention and node not in others, "not only attention reads it")
        k, v = argument(user, "k"), argument(user, "v")
        caches = {k.target, v.target} <= {extend_cache, append_to_cache}
        require(caches and set(k.users) == set(v.users), "keys and values are not cached alike")
        int8 = [argument(each, "is_key") for each in (k, v) if argument(each, "scales")]
        require(int8 in ([], [True, False]), "int8 takes both keys and values, each as what it is")
        if k.target is v.target:  # The first of the two checks for both.
            require_kernel(user)
            node.graph.erase_node(_appending(v if node is k else k))
    return _appending(node)
