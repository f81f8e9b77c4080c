"""Cuts any model's forward pass in two: its body, and all that it does from there to the logits.

Architectures scale, cap or crop their logits, or project before the head, each in its own
`forward`. So both halves are run through that method, with a stand-in for the body.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollq.pipeline.models.output_head import OutputHead
from rollq.pipeline.models.policy import Policy
from rollq.pipeline.system.memory import is_out_of_memory

# The least that a caller must get. It saves work only for a model that cannot be cut.
Needs = Literal["last state", "states", "states and hidden"]


class BodyOutput(NamedTuple):
    """What the first half of a forward pass gives. Its tensors are [batch, tokens, ...]."""

    # What the head takes.
    states: Tensor
    # The last hidden states, if they were asked for.
    hidden: Tensor | None
    # transformers' own output, with any cache.
    output: Any


class OwnHead(OutputHead):
    """The output head as a model's own `forward` applies it to the body's hidden states."""

    def __init__(self, policy: Policy, body: nn.Module) -> None:
        super().__init__(policy)
        self._body = body

    def run_body(self, input_ids: Tensor, needs: Needs, **options: Any) -> BodyOutput:
        """Runs the model as far as the end of its body."""
        outputs = []
        forward = self._body.forward

        def run_and_stop(*args: Any, **kwargs: Any) -> None:
            outputs.append(forward(*args, **kwargs))
            raise _Stop

        with _replaced(self._body, run_and_stop), contextlib.suppress(_Stop):
            self.model(input_ids=input_ids, **options)
        (output,) = outputs
        return BodyOutput(output[0], output[0], output)

    def logits(self, hidden: Tensor) -> Tensor:
        # They have no values, so a model that reads its ids after the body fails, and is not wrong.
        input_ids = torch.empty(1, len(hidden), dtype=torch.long, device="meta")
        with _replaced(self._body, lambda *args, **kwargs: _HiddenStates(hidden[None])):
            logits: Tensor = self.model(input_ids=input_ids, use_cache=False).logits
        return logits.squeeze(0).float()

    def parameters(self) -> list[nn.Parameter]:
        inside = set(self._body.parameters()) - set(super().parameters())
        return [parameter for parameter in self.model.parameters() if parameter not in inside]


class WholeModel(OutputHead):
    """Takes the place of `OwnHead` for a model that cannot be cut. Its states are the logits."""

    def run_body(self, input_ids: Tensor, needs: Needs, **options: Any) -> BodyOutput:
        arguments = inspect.signature(self.model.forward).parameters
        needs_hidden = needs == "states and hidden"
        if needs == "last state" and "logits_to_keep" in arguments:
            options["logits_to_keep"] = 1
        output = self.model(input_ids=input_ids, output_hidden_states=needs_hidden, **options)
        return BodyOutput(output.logits, output.hidden_states[-1] if needs_hidden else None, output)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()

    def parameters(self) -> list[nn.Parameter]:
        return []


def own_head(policy: Policy) -> OwnHead | WholeModel:
    """Cuts a model after its body, if its `forward` needs only hidden states from there on.

    It reads no value, so the model may be on the meta device.
    """
    model = policy.model
    # Outermost first.
    for body in model.modules():
        is_submodel = isinstance(body, PreTrainedModel) and body is not model
        if is_submodel and _can_cut(OwnHead(policy, body)):
            return OwnHead(policy, body)
    return WholeModel(policy)


@torch.no_grad()
def _can_cut(head: OwnHead) -> bool:
    rows = 3

    def fail(*args: Any, **kwargs: Any) -> None:
        raise LookupError("the model embeds its tokens outside this body")

    try:
        weight = head.model.get_output_embeddings().weight
        with _replaced(head.model.get_input_embeddings(), fail):
            logits = head.logits(weight.new_zeros(rows, weight.shape[1]))
    # Whatever an architecture's code raises for what the stand-ins lack.
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return logits.shape[:-1] == (rows,)


class _Stop(Exception):
    """Leaves a model's `forward` once its body has run."""


class _HiddenStates:
    """Stands in for a body's output, of whichever class. Every other field is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


@contextlib.contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Gives a module another `forward` for a while."""
    earlier_override = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if earlier_override:
            module.forward = earlier_override
