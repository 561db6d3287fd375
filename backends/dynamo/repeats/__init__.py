"""Spares Dynamo the tracing of a module's call that is like one that it has already traced.

Dynamo reads the bytecode of every layer, which is most of a first call. Here it reads two. The
second is recorded, and each later one gets a copy of its nodes and of its guards, on its own
weights. The graph and the guards are those that Dynamo would have made. Whatever is not understood
is left to Dynamo. torch's nested compile regions cannot do this: they refuse a layer that writes to
a cache, and leave the layers that they copy without guards.

This works on the objects of Dynamo's tracer, so it runs only on a torch that it was tested with.
"""
