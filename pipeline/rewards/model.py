"""Scores with a sequence classifier on transformers or vLLM, for the `model` reward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForSequenceClassification

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.devices import DTYPES, find_device
from rollq.pipeline.models.plain_path.policy import plain_attention
from rollq.pipeline.models.weights.loading import refuse_missing_weights
from rollq.pipeline.rewards.interface import InputSize, LoadedReward, Rollout
from rollq.pipeline.rewards.model_text import NO_LIMIT, Encoding, ModelText
from rollq.pipeline.system.vllm_setup import start_vllm

# Takes the model's inputs, and gives logits of shape [rows, labels].
Classifier = Callable[[Sequence[Encoding]], Tensor]


def load_model_reward(inputs: Inputs, index: int) -> LoadedReward:
    text = ModelText(inputs, index)
    reward = text.reward
    source = reward.model if reward.revision else str(inputs.reward_folder(index))
    dtype = inputs.job.model.dtype if reward.dtype == "auto" else reward.dtype
    load_classifier = _load_on_vllm if reward.engine == "vllm" else _load_on_transformers
    classify = load_classifier(text, source, dtype)
    is_multi_label = text.config.problem_type == "multi_label_classification"
    labels_are_exclusive = text.config.num_labels > 1 and not is_multi_label

    def score(rollouts: Sequence[Rollout]) -> Tensor:
        encodings = [encoding for encoding, _ in map(text.encode, rollouts)]
        scores = classify(encodings).float()
        if reward.output == "probability":
            scores = scores.softmax(-1) if labels_are_exclusive else scores.sigmoid()
        return scores[:, text.label]

    def measure(rollout: Rollout) -> InputSize:
        encoding, is_truncated = text.encode(rollout)
        return InputSize(len(encoding["input_ids"]), is_truncated)

    return LoadedReward(score, measure=measure)


def _load_on_transformers(text: ModelText, source: str, dtype: str) -> Classifier:
    loaded: Any = AutoModelForSequenceClassification.from_pretrained(
        source,
        revision=text.reward.revision,
        dtype=DTYPES[dtype],
        attn_implementation=plain_attention(text.config),
        output_loading_info=True,
    )
    model, loading = loaded
    refuse_missing_weights(source, loading)
    model.to(find_device()).eval()
    _keep_head_in_float32(model)
    config = model.config.get_text_config()
    own_pad_id = getattr(config, "pad_token_id", None)

    def padded(rows: list[list[int]], value: int) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(model.device)

    @torch.no_grad()
    def classify(rows: Sequence[Encoding]) -> Tensor:
        ids = [row["input_ids"] for row in rows]
        pad_id = _id_that_ends_no_row(ids) if own_pad_id is None else own_pad_id
        model.config.pad_token_id = pad_id
        config.pad_token_id = pad_id
        arguments = {
            "input_ids": padded(ids, pad_id),
            "attention_mask": padded([[1] * len(row) for row in ids], 0),
        }
        if all("token_type_ids" in row for row in rows):
            arguments["token_type_ids"] = padded([row["token_type_ids"] for row in rows], 0)
        logits: Tensor = model(**arguments).logits
        return logits

    return classify


def _keep_head_in_float32(model: Any) -> None:
    """Makes the layers on top of the base model compute in float32.

    A logit in bfloat16 has three digits, which would tie most good responses.
    """
    body = set(model.base_model.modules())
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer not in body:
            layer.float().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))


def _id_that_ends_no_row(rows: list[list[int]]) -> int:
    """Finds an id to pad with, for a model that has none.

    A decoder is read at its last token that is no pad, so any id will do that ends no row.
    """
    last_ids = {row[-1] for row in rows}
    return min(set(range(len(rows) + 1)) - last_ids)


def _load_on_vllm(text: ModelText, source: str, dtype: str) -> Classifier:
    llm = start_vllm(
        source,
        runner="pooling",
        revision=text.reward.revision,
        dtype=dtype,
        max_model_len=text.limit if text.limit < NO_LIMIT else None,
        gpu_memory_utilization=text.reward.gpu_memory_utilization,
        # With it, a score's rounding would depend on what was scored before.
        enable_prefix_caching=False,
    )
    from vllm import PoolingParams
    from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

    # Encoders such as BERT have a causal form too, and are told by their token types.
    has_token_types = hasattr(text.config, "type_vocab_size")
    is_decoder = type(text.config) in MODEL_FOR_CAUSAL_LM_MAPPING and not has_token_types
    pad_id = getattr(text.config.get_text_config(), "pad_token_id", None) if is_decoder else None

    def prompt_for(row: Encoding) -> dict[str, list[int]]:
        ids = list(row["input_ids"])
        # vLLM reads the last token, and transformers the last that is no pad.
        while len(ids) > 1 and ids[-1] == pad_id:
            ids.pop()
        return {"prompt_token_ids": ids}

    def settings_for(row: Encoding) -> Any:
        token_types = row.get("token_type_ids", [])
        extra = None
        if any(token_types):
            extra = {"compressed_token_type_ids": compress_token_type_ids(token_types)}
        return PoolingParams(use_activation=False, extra_kwargs=extra)

    def classify(rows: Sequence[Encoding]) -> Tensor:
        prompts = list(map(prompt_for, rows))
        settings = list(map(settings_for, rows))
        outputs = llm.classify(prompts, pooling_params=settings, use_tqdm=False)
        return torch.tensor([output.outputs.probs for output in outputs])

    return classify
