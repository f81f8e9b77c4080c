"""Methods that vLLM mixes into each of its workers, and that are called on all by name."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor


class Rank:
    """An extension of vLLM's worker. Its attributes have a prefix, as they sit among vLLM's."""

    _rollq_temperature: float | None = None
    _rollq_tempered = False

    def load_version(self: Any, folder: str, tied: Mapping[str, str]) -> None:
        """Replaces the model's weights with those in a version's folder."""
        self.reload_weights(weights_iterator=_weights(Path(folder), tied))

    def set_temperature(self: Any, temperature: float) -> None:
        """Has the logits divided by the temperature as they leave the model.

        vLLM gives log-probs from before its own temperature or from after top-k and top-p.
        Ours are from between the two.
        """
        from vllm.lora.layers import LogitsProcessorWithLoRA
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        def temper(module: object, inputs: object, logits: Tensor | None) -> Tensor | None:
            if logits is None or self._rollq_temperature == 1:
                return logits
            self._rollq_tempered = True
            return logits.float().div(self._rollq_temperature)

        if self._rollq_temperature is None:
            for module in self.get_model().modules():
                if isinstance(module, LogitsProcessor | LogitsProcessorWithLoRA):
                    module.register_forward_hook(temper)
        self._rollq_temperature = temperature
        self._rollq_tempered = False

    def has_tempered(self) -> bool:
        """Whether any logits have been divided since the temperature was set."""
        return self._rollq_tempered


def _weights(folder: Path, tied: Mapping[str, str]) -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor of a version, under each of its names.

    vLLM silently keeps the old value of a weight that it is not given.
    """
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, framework="pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                tied_names = [target for target, source in tied.items() if source == name]
                for alias in (name, *tied_names):
                    yield alias, tensors.get_tensor(name)
