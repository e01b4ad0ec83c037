"""Each of Keras's optimizers as a rule, its options and its state. Arguments are Keras's own."""

from typing import Any

import keras
import torch
from torch import Tensor

from fused_optim.keras._base import Variables
from fused_optim.keras._fused import FusedKerasOptimizer, Launch
from fused_optim.keras._layout import Layout, Role
from fused_optim.keras._tensors import writable

serializable = keras.saving.register_keras_serializable("fused_optim")


def _moment_options(optimizer: FusedKerasOptimizer) -> dict[str, Any]:
    return {"beta1": optimizer.beta_1, "beta2": optimizer.beta_2, "eps": optimizer.epsilon}


def _moments(optimizer: FusedKerasOptimizer) -> dict[str, Variables]:
    return {"exp_avg": optimizer._momentums, "exp_avg_sq": optimizer._velocities}


@serializable
class SGD(FusedKerasOptimizer, keras.optimizers.SGD):
    """`keras.optimizers.SGD`, fused. The learning rate is inside the momentum."""

    _rule = "sgd"

    def _rule_options(self) -> dict[str, Any]:
        return {"momentum": self.momentum, "nesterov": self.nesterov, "lr_in_buffer": True}

    def _slots(self) -> dict[str, Variables]:
        return {"momentum_buffer": self.momentums} if self.momentum != 0 else {}


@serializable
class RMSprop(FusedKerasOptimizer, keras.optimizers.RMSprop):
    """`keras.optimizers.RMSprop`, fused. Epsilon is inside the root, and the learning rate inside
    the momentum."""

    _rule = "rmsprop"

    def _rule_options(self) -> dict[str, Any]:
        return {
            "alpha": self.rho,
            "eps": self.epsilon,
            "momentum": self.momentum,
            "centered": self.centered,
            "eps_inside_sqrt": True,
            "lr_in_buffer": True,
        }

    def _slots(self) -> dict[str, Variables]:
        return {
            "square_avg": self._velocities,
            **({"momentum_buffer": self._momentums} if self.momentum != 0 else {}),
            **({"grad_avg": self._average_gradients} if self.centered else {}),
        }


@serializable
class Adagrad(FusedKerasOptimizer, keras.optimizers.Adagrad):
    """`keras.optimizers.Adagrad`, fused. Epsilon is inside the root."""

    _rule = "adagrad"

    def _rule_options(self) -> dict[str, Any]:
        return {"eps": self.epsilon, "eps_inside_sqrt": True}

    def _slots(self) -> dict[str, Variables]:
        return {"sum": self._accumulators}


@serializable
class Adadelta(FusedKerasOptimizer, keras.optimizers.Adadelta):
    """`keras.optimizers.Adadelta`, fused."""

    _rule = "adadelta"

    def _rule_options(self) -> dict[str, Any]:
        return {"rho": self.rho, "eps": self.epsilon}

    def _slots(self) -> dict[str, Variables]:
        return {"square_avg": self._accumulated_grads, "acc_delta": self._accumulated_delta_vars}


@serializable
class Adam(FusedKerasOptimizer, keras.optimizers.Adam):
    """`keras.optimizers.Adam`, fused. Epsilon is added to the root before its bias correction."""

    _rule = "adam"

    def _rule_options(self) -> dict[str, Any]:
        return {**_moment_options(self), "amsgrad": self.amsgrad, "eps_before_correction": True}

    def _slots(self) -> dict[str, Variables]:
        return _moments(self) | ({"max_exp_avg_sq": self._velocity_hats} if self.amsgrad else {})


@serializable
class AdamW(Adam, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW`, fused: Adam with weight decay on by default."""


@serializable
class Adamax(FusedKerasOptimizer, keras.optimizers.Adamax):
    """`keras.optimizers.Adamax`, fused. Epsilon is outside the maximum."""

    _rule = "adamax"

    def _rule_options(self) -> dict[str, Any]:
        return {**_moment_options(self), "eps_outside_max": True}

    def _slots(self) -> dict[str, Variables]:
        return {"exp_avg": self._m, "exp_inf": self._u}


@serializable
class Nadam(FusedKerasOptimizer, keras.optimizers.Nadam):
    """`keras.optimizers.Nadam`, fused. The momentum warms up by `0.96 ** step`."""

    _rule = "nadam"

    def _rule_options(self) -> dict[str, Any]:
        return {**_moment_options(self), "momentum_decay": 1}

    def _slots(self) -> dict[str, Variables]:
        return _moments(self)

    def _scalars(self) -> dict[str, keras.Variable]:
        return {"mu_product": self._u_product}

    def _launch(self, layout: Layout, state: list[Tensor], launch: Launch) -> None:
        # The rule advances a product of momenta for each tensor; Keras shares one among all.
        members = [member for member in layout.members if member.role != Role.AVERAGED]
        [shared] = writable([self._u_product])
        shared = shared.detach()
        copies = shared.to(torch.promote_types(shared.dtype, torch.float32)).repeat(len(members))
        for member, copy in zip(members, copies.unbind(), strict=True):
            state[member.places["mu_product"]] = copy
        launch(state)
        shared.copy_(state[layout.members[layout.roles.index(Role.HAS_GRAD)].places["mu_product"]])


@serializable
class Lion(FusedKerasOptimizer, keras.optimizers.Lion):
    """`keras.optimizers.Lion`, fused."""

    _rule = "lion"

    def _rule_options(self) -> dict[str, Any]:
        return {"beta1": self.beta_1, "beta2": self.beta_2}

    def _slots(self) -> dict[str, Variables]:
        return {"exp_avg": self._momentums}


@serializable
class Ftrl(FusedKerasOptimizer, keras.optimizers.Ftrl):
    """`keras.optimizers.Ftrl`, fused."""

    _rule = "ftrl"

    def _rule_options(self) -> dict[str, Any]:
        return {
            "lr_power": self.learning_rate_power,
            "l1": self.l1_regularization_strength,
            "l2": self.l2_regularization_strength,
            "l2_shrinkage": self.l2_shrinkage_regularization_strength,
            "beta": self.beta,
        }

    def _slots(self) -> dict[str, Variables]:
        return {"accumulator": self._accumulators, "linear": self._linears}


@serializable
class Lamb(FusedKerasOptimizer, keras.optimizers.Lamb):
    """`keras.optimizers.Lamb`, fused. Weight decay comes first, outside the trust ratio."""

    _rule = "lamb"

    def _rule_options(self) -> dict[str, Any]:
        always = {"bias_correction": True, "grad_averaging": True, "use_nvlamb": True}
        return {**_moment_options(self), **always}

    def _slots(self) -> dict[str, Variables]:
        return _moments(self)


@serializable
class Adafactor(FusedKerasOptimizer, keras.optimizers.Adafactor):
    """`keras.optimizers.Adafactor`, fused. `epsilon_1` is added to every squared gradient."""

    _rule = "adafactor"

    def _rule_options(self) -> dict[str, Any]:
        # `relative_step` is absent: Keras caps the rate at 1 / sqrt(step) whatever its value.
        return {
            "beta2_decay": self.beta_2_decay,
            "eps_in_square": self.epsilon_1,
            "eps2": self.epsilon_2,
            "d": self.clip_threshold,
        }

    def _slots(self) -> dict[str, Variables]:
        return {"variance": self._v, "row_var": self._r, "col_var": self._c}

    def _launch(self, layout: Layout, state: list[Tensor], launch: Launch) -> None:
        updated = []
        for _, position, role, places in layout.members:
            if "row_var" in places:
                row, column = places["row_var"], places["col_var"]
                rows = state[row] = state[row].unsqueeze(-1)
                columns = state[column] = state[column].unsqueeze(-2)
                if role == Role.HAS_GRAD:
                    updated.append((rows, columns, self._v[position]))
        launch(state)
        # The rule needs only the factors, but Keras's variables include their product.
        for rows, columns, product in updated:
            shares = (rows / rows.mean(-2, keepdim=True)).masked_fill_(rows == 0, 0)
            torch.mul(shares, columns, out=writable([product])[0])
