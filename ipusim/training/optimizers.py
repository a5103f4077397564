"""The optimisers' settings. The formulas are PyTorch's, and those of the papers for LAMB and LARS."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass

from ipusim.errors import Error
from ipusim.support.kinds import choice


def check_number(name: str, value: object, below: float = math.inf) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        limit = "" if below == math.inf else f" and less than {below:g}"
        raise Error(f"{name} must be a number, 0 or more{limit}, not {value!r}")


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent. The weight decay is added to the gradient."""

    learning_rate: float = 1e-3
    _: KW_ONLY
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        check_number("the learning rate", self.learning_rate)
        check_number("the momentum", self.momentum)
        check_number("the weight decay", self.weight_decay)
        if self.nesterov and not self.momentum:
            raise Error("Nesterov's method needs a momentum above 0")


@dataclass(frozen=True)
class Adam:
    """Adam. The weight decay is added to the gradient."""

    learning_rate: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check_number("the learning rate", self.learning_rate)
        check_number("epsilon", self.epsilon)
        check_number("the weight decay", self.weight_decay)
        if not isinstance(self.betas, tuple) or len(self.betas) != 2:
            raise Error(f"betas must be a tuple of two numbers, not {self.betas!r}")
        for beta in self.betas:
            check_number("each of betas", beta, below=1)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    _: KW_ONLY
    weight_decay: float = 0.01


@dataclass(frozen=True)
class LAMB(Adam):
    """Adam whose step for each tensor is in proportion to that tensor's norm (You et al., arXiv:1904.00962)."""

    _: KW_ONLY
    epsilon: float = 1e-6
    weight_decay: float = 0.01


@dataclass(frozen=True)
class LARS:
    """Momentum with a learning rate for each tensor, in proportion to its norm (You et al., arXiv:1708.03888)."""

    learning_rate: float = 1.0
    _: KW_ONLY
    momentum: float = 0.9
    weight_decay: float = 5e-4
    trust_coefficient: float = 1e-3

    def __post_init__(self) -> None:
        check_number("the learning rate", self.learning_rate)
        check_number("the momentum", self.momentum)
        check_number("the weight decay", self.weight_decay)
        check_number("the trust coefficient", self.trust_coefficient)


Optimizer = SGD | Adam | LARS
_BY_NAME: dict[str, type[Optimizer]] = {"sgd": SGD, "adam": Adam, "adamw": AdamW, "lamb": LAMB, "lars": LARS}


def optimizer_named(name: str) -> type[Optimizer]:
    choice(*_BY_NAME).check("the optimizer", name)
    return _BY_NAME[name]
