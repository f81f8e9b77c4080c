"""Scores with a sequence classifier on transformers or vLLM, for the `model` reward."""

import os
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
from rollq.pipeline.models.weights.tensor_files import fetch
from rollq.pipeline.rewards.interface import InputSize, LoadedReward, Rollout
from rollq.pipeline.rewards.model_text import NO_LIMIT, Encoding, ModelText
from rollq.pipeline.system.gpus import cuda_failure
from rollq.pipeline.system.vllm_setup import start_vllm

# Takes the model's inputs, and gives logits of shape [rows, labels].
Classifier = Callable[[Sequence[Encoding]], Tensor]
# The most pad tokens in one forward pass. A pass of its own costs a GPU about as much as these.
MOST_PADDING = 512


def load_model_reward(inputs: Inputs, index: int) -> LoadedReward:
    text = ModelText(inputs, index)
    reward = text.reward
    revision = None if reward.store_weights else reward.revision
    source = reward.model if revision else str(inputs.reward_folder(index))
    dtype = inputs.job.model.dtype_of_other(reward.dtype)
    load_classifier = _load_on_vllm if reward.engine == "vllm" else _load_on_transformers
    classify = load_classifier(text, source, revision, dtype)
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


def _load_on_transformers(
    text: ModelText, source: str, revision: str | None, dtype: str
) -> Classifier:
    loaded: Any = AutoModelForSequenceClassification.from_pretrained(
        fetch(source, revision),
        dtype=DTYPES[dtype],
        attn_implementation=plain_attention(text.config),
        output_loading_info=True,
    )
    model, loading = loaded
    refuse_missing_weights(source, loading)
    model.to(find_device()).eval()
    _keep_head_in_float32(model)
    config = model.config.get_text_config()
    # One pass reads the whole text, so every layer's keys and values would be kept for nothing.
    model.config.use_cache = False
    config.use_cache = False
    own_pad_id = getattr(config, "pad_token_id", None)

    def padded(rows: list[list[int]], value: int) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(model.device)

    @torch.no_grad()
    def classify_together(rows: Sequence[Encoding]) -> Tensor:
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
        return logits.cpu()

    def classify(rows: Sequence[Encoding]) -> Tensor:
        runs = _runs_of_like_length([len(row["input_ids"]) for row in rows])
        try:
            logits = [classify_together([rows[index] for index in run]) for run in runs]
        except Exception:
            _exit_if_gpu_is_broken()
            raise
        order = torch.tensor([index for run in runs for index in run])
        return torch.cat(logits)[order.argsort()]

    return classify


def _runs_of_like_length(lengths: Sequence[int]) -> list[list[int]]:
    """Sorts rows by length, and cuts their indices into runs that each need little padding."""
    runs: list[list[int]] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if runs:
            padding += lengths[runs[-1][0]] - lengths[index]
        if not runs or padding > MOST_PADDING:
            runs.append([])
            padding = 0
        runs[-1].append(index)
    return runs


def _exit_if_gpu_is_broken() -> None:
    """Ends the reward's process if all its later calls would fail, so that a new one is started."""
    failure = cuda_failure()
    if failure:
        print(f"A reward model cannot use its GPU any more: {failure}", flush=True)
        os._exit(1)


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


def _load_on_vllm(text: ModelText, source: str, revision: str | None, dtype: str) -> Classifier:
    fetch(source, revision)  # vLLM's own error would not say that the hub is away.
    llm = start_vllm(
        source,
        runner="pooling",
        revision=revision,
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
