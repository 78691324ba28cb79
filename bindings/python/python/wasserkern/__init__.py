"""Fast kernels for learning with optimal transport."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._conditional import conditional_softmax
from ._native import (
    Conditional,
    Dense,
    Divergence,
    Estimate,
    NotConverged,
    Regularised,
    Solution,
    SolutionBatch,
    __version__,
    log_squared,
    nearest_neighbours,
    rademacher_linear,
    sample_weights,
    sign_product,
    sinkhorn,
    sinkhorn_batch,
    sinkhorn_divergence,
    sinkhorn_matrix,
    sinkhorn_plan,
    wdwd,
)

if TYPE_CHECKING:
    from . import distributed as distributed
    from . import torch as torch
    from .models import AnchorClustering, ConditionalEmbedding, PairingAutoencoder, SetClassifier, load
else:

    def __getattr__(name: str) -> Any:
        """Imports scikit-learn and PyTorch, which take seconds, only once they are needed."""
        if name in ("distributed", "models", "torch"):
            return import_module(f".{name}", __name__)
        if name in __all__:
            return getattr(import_module(".models", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AnchorClustering",
    "Conditional",
    "ConditionalEmbedding",
    "Dense",
    "Divergence",
    "Estimate",
    "NotConverged",
    "PairingAutoencoder",
    "Regularised",
    "SetClassifier",
    "Solution",
    "SolutionBatch",
    "__version__",
    "conditional_softmax",
    "load",
    "log_squared",
    "nearest_neighbours",
    "rademacher_linear",
    "sample_weights",
    "sign_product",
    "sinkhorn",
    "sinkhorn_batch",
    "sinkhorn_divergence",
    "sinkhorn_matrix",
    "sinkhorn_plan",
    "wdwd",
]
