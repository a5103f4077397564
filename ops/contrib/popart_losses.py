"""PopART's losses."""

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.ops.contrib.signatures import floats, popart, settings
from ipusim.ops.contrib.standard import standard
from ipusim.ops.primitives.map import map
from ipusim.ops.registry import Node


def _reduction(node: Node) -> str:
    return node.choice("reduction", "Mean", "Sum", "None")


def _reduced(node: Node, x: Tensor) -> Tensor:
    return x if _reduction(node) == "None" else standard(node, f"Reduce{_reduction(node)}", {"keepdims": 0}, x)


@popart("IdentityLoss")
def _identity_loss(node: Node, x: Tensor) -> Tensor:
    settings(node, reduction="")
    floats(x=x)
    return _reduced(node, x)


@popart("L1")
def _l1(node: Node, x: Tensor) -> Tensor:
    settings(node, None, reduction="", **{"lambda": 0.0})
    floats(x=x)
    return _reduced(node, map(lambda x: node["lambda"] * abs(x), x))


@popart("Nll")
def _likelihood_loss(node: Node, probabilities: Tensor, labels: Tensor) -> Tensor:
    """The classes are the last axis."""
    given = settings(node, reduction="", ignoreIndex=0, inputIsLogProbability=0)
    floats(probabilities=probabilities)
    if labels.dtype.kind not in "iu" or probabilities.ndim < 2:
        raise Error(f"it takes probabilities with a batch and integer labels, not {probabilities} and {labels}")
    logs = probabilities if given["inputIsLogProbability"] else map(expr.log, probabilities)
    attributes = {"ignore_index": given["ignoreIndex"]} if "ignoreIndex" in node.attributes else {}
    attributes["reduction"] = _reduction(node).lower()
    return standard(node, "NegativeLogLikelihoodLoss", attributes, logs.move_axis(-1, 1), labels)
