"""In a graph, a compressed module's `weight` is an unpacked copy, which a write must not reach."""

from torch import fx

from fxlathe.formats.experts import unpack_stack
from fxlathe.formats.linear import unpack
from fxlathe.kernels.torch_private import OpOverload
from fxlathe.passes.effects import aliased_by, is_plain_call, name_of, written_by
from fxlathe.passes.values import argument, tensor_of

# Dynamo's names for calls of NumPy, which have no schema to say what they view or write.
_NUMPY = "wrapped_"
_NUMPY_VIEWS = {"asarray", "getitem", "reshape", "ravel", "transpose", "squeeze", "diagonal"}


def unchangeable(writer: object, name: str) -> RuntimeError:
    return RuntimeError(
        f"{writer} writes to {name}, which is compressed and cannot change. "
        "Change the weights before calling fxlathe.compress."
    )


def views_of_unpacked(graph: fx.Graph) -> dict[fx.Node, str]:
    """The nodes that stand for the memory of such a weight, each with the weight's name."""
    found: dict[fx.Node, str] = {}
    for op in (unpack, unpack_stack):
        for source in graph.find_nodes(op="call_function", target=op, sort=False):
            name = argument(source, "data").meta.get("source", "a weight").removesuffix("_packed")
            views = [source]
            for view in views:
                found[view] = name
                views += [user for user in view.users if _may_view(user, view)]
    return found


def _may_view(node: fx.Node, source: fx.Node) -> bool:
    name = name_of(node)
    if not isinstance(node.target, OpOverload):
        views = name == "_get_data_attr" or name.removeprefix(_NUMPY) in _NUMPY_VIEWS
        return views and node.args[0] is source
    if name in ("to", "type_as"):
        dtypes = {getattr(tensor_of(each), "dtype", None) for each in (node, source)}
        return node.args[0] is source and len(dtypes) == 1
    return source in aliased_by(node)


def _writes(node: fx.Node, view: fx.Node) -> bool:
    if name_of(node).startswith(_NUMPY):  # A call whose result is not used is there to write.
        return node.kwargs.get("out") is view or (node.args[:1] == (view,) and not node.users)
    return is_plain_call(node) and view in written_by(node)


def refuse_writes(graph: fx.Graph) -> None:
    for view, name in views_of_unpacked(graph).items():
        for user in view.users:
            if _writes(user, view):
                raise unchangeable(name_of(user), name)
