"""Forward and back propagation, stated once. Every backend runs these programs.

Layers count from 1 to L, and rows of a matrix are samples.
"""

from collections.abc import Iterator
from functools import cache

from gpunn.backends.operations import Kind, Operation, Program


def forward_pass(L: int) -> Iterator[Operation]:
    yield Operation(Kind.GATHER)  # A_0 = X
    for layer in range(1, L + 1):
        yield Operation(Kind.FORWARD, layer)  # Z = A_prev Wᵀ + b,  A = f(Z)


def backward_pass(L: int, *for_each_layer: Kind) -> Iterator[Operation]:
    yield Operation(Kind.OUTPUT_ERROR, L)  # BP1  δ_L = ∇C ⊙ f′(Z_L)
    for layer in range(L, 0, -1):
        if layer > 1:
            yield Operation(Kind.PROPAGATE, layer)  # BP2  δ_prev = (δ W) ⊙ f′(Z_prev), before W changes
        for kind in for_each_layer:
            yield Operation(kind, layer)  # BP3  ∂b = Σ δ,  BP4  ∂W = δᵀ A_prev + (λ/n) W,  then descent


@cache
def inference(L: int) -> Program:
    return Program((*forward_pass(L), Operation(Kind.OUTPUT, L)))


@cache
def evaluation(L: int) -> Program:
    """The outputs and the cost."""
    return Program((*forward_pass(L), Operation(Kind.OUTPUT_ERROR, L), Operation(Kind.OUTPUT, L)))


@cache
def accumulation(L: int) -> Program:
    """Add a batch's gradient to the gradient buffer."""
    return Program((*forward_pass(L), *backward_pass(L, Kind.ACCUMULATE)))


@cache
def descent(L: int, clip: bool) -> Program:
    """Apply what the gradient buffer holds."""
    updates = (Operation(Kind.UPDATE, layer) for layer in range(L, 0, -1))
    return Program((Operation(Kind.CLIP), *updates) if clip else tuple(updates))


@cache
def training_step(L: int, clip: bool) -> Program:
    if clip:  # no layer may change until the whole gradient's length is known
        return Program((*forward_pass(L), *backward_pass(L, Kind.GRADIENT), *descent(L, clip).operations))
    return Program((*forward_pass(L), *backward_pass(L, Kind.GRADIENT, Kind.UPDATE)))
