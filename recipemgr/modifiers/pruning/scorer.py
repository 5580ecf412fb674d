"""The score of a pruner: what each weight is worth. Built-in and user's scores share this class."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.devices import moved_to
from recipemgr.model.ranks import local
from recipemgr.modifiers.action import Context
from recipemgr.pruning.scores import Saliency

Sparsities = Mapping[str, float]
# Takes a source of scores by parameter name, and returns the masks that prune the lowest.
Rank = Callable[[Callable[[str], Saliency]], dict[str, Tensor]]


class Scorer:
    """Scores the weights of one pruner during one run. Pass a subclass to ``register_score``.

    Only ``scores`` is required. A mask update calls ``prepare``, then ``scores`` for each
    parameter, then ``correct``, all without autograd. Under DDP, every rank must compute the
    same scores.

    Args:
        spec: The modifier, with the fields that the recipe gave it.
        context: The run's ``model``, ``optimizer`` and ``clock``.
        params: The parameters to prune, by name.

    Example:
        >>> @register_score
        ... class SquaredPruningModifier(Scorer):
        ...     def scores(self, name):
        ...         return self.params[name].square()
    """

    absolute: ClassVar[bool] = False  # rank by the absolute value of the scores
    regrows: ClassVar[bool] = True  # a pruned weight returns if it outscores another
    works_sharded: ClassVar[bool] = False  # it scores the local shard, under FSDP2

    def __init__(self, spec: Any, context: Context, params: Mapping[str, nn.Parameter]) -> None:
        self.spec, self.context, self.params = spec, context, params

    def scores(self, name: str) -> Tensor:
        """A score for each weight of the parameter ``name``. The lowest are pruned.

        Args:
            name: A key of ``params``.

        Returns:
            A tensor of the parameter's shape.
        """
        raise NotImplementedError

    def install(self) -> None:
        """Allocate buffers or add hooks. Called once every modifier has accepted the model."""

    def see_gradients(self) -> None:
        """Called on each training step, once its gradients exist, until the last update."""

    def prepare(self) -> None:
        """Do the work that all parameters of one update share, such as sampling gradients."""

    def correct(self, masks: Mapping[str, Tensor]) -> None:
        """Adjust the weights that stay, just before those where ``masks`` are 0 are zeroed.

        Args:
            masks: The new masks, by parameter name.
        """

    def close(self) -> None:
        """Free memory: the last update has been made."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, by copy, with the same keys and shapes at every step.

        Returns:
            Tensors and plain data, under keys other than ``held``, ``masks`` and
            ``init_sparsities``.
        """
        return {}

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Raise a ``UserError`` if a saved state cannot be loaded.

        Args:
            state: The pruner's saved state.
        """

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what ``state_dict`` returned. ``state`` also holds the pruner's own keys.

        Args:
            state: The pruner's saved state.
        """

    def rounds(self, target: Sparsities, previous: Sparsities | None) -> Iterator[Sparsities]:
        """The sparsities through which one update goes from ``previous`` to ``target``.

        :meta private:
        """
        yield target

    def choose(self, rank: Rank) -> dict[str, Tensor]:
        """The masks of one round.

        :meta private:
        """
        self.prepare()
        masks = rank(self.saliency)
        self.correct(masks)
        return masks

    def saliency(self, name: str) -> Saliency:
        """``scores``, checked and in the form that a pattern ranks.

        :meta private:
        """
        scores, shape = self.scores(name), local(self.params[name]).shape
        if not isinstance(scores, Tensor) or scores.shape != shape:
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            wanted = f"a tensor of shape {list(shape)} for {name}"
            raise UserError(f"{self.spec.tag} must return {wanted}, not {got}")
        return Saliency(name, moved_to(scores.detach(), self.params[name].device), self.absolute)

    def magnitudes(self, name: str) -> Saliency:
        """The weights' magnitudes, for a score that falls back on them.

        :meta private:
        """
        return Saliency(name, local(self.params[name]), absolute=True)


class Magnitude(Scorer):
    """The score of a weight w is abs(w)."""

    absolute = works_sharded = True

    def scores(self, name: str) -> Tensor:
        return local(self.params[name])
