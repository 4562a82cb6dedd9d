"""An operator's orders, checked against the run before they are logged."""

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.common.protocol.messages import Action, Order
from .records import Steered
from .state import RunState


def record_for(order: Order, recipe: Recipe, state: RunState) -> Steered:
    if order.action == Action.EXTEND:
        return _extension(order, state.budgeted(recipe))
    if order.action == Action.RESUME:
        if state.finished and not state.stopping:
            raise SkerryError("the run's budget is spent. Use `skerry extend`.")
        return Steered("resume")
    if state.finished:
        raise SkerryError("the run is finished.")
    return Steered("pause" if order.action == Action.PAUSE else "finish")


def _extension(order: Order, recipe: Recipe) -> Steered:
    train = recipe.train
    epochs = train.epochs or (None if train.max_tokens or train.max_rounds else 1)
    budgets = {"epochs": epochs, "max_tokens": train.max_tokens, "max_rounds": train.max_rounds}
    wanted = {key: value for key in budgets if (value := getattr(order, key)) is not None}
    present = ", ".join(f"train.{key} {value:,}" for key, value in budgets.items() if value)
    if not wanted:
        raise SkerryError(f"give a new total. The budget is {present}.")
    for key, value in wanted.items():
        if not (current := budgets[key]):
            raise SkerryError(f"train.{key} does not limit this run. Its budget is {present}.")
        if not current < value < (1e6 if key == "epochs" else 2**62):
            raise SkerryError(f"give the new total, which must be above train.{key} {current:,}.")
    return Steered("extend", **wanted)
