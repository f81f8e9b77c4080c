"""The `model` reward: a sequence classifier, on transformers or vLLM."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForSequenceClassification

from rollq.pipeline.inputs import Inputs
from rollq.pipeline.models.loading import (
    DTYPES,
    exact_attention,
    find_device,
    refuse_missing_weights,
)
from rollq.pipeline.rewards.interface import LoadedReward, Rollout
from rollq.pipeline.rewards.model_text import NO_LIMIT, Encoding, ModelText
from rollq.pipeline.system.vllm_setup import start_vllm

# To logits of [rows, labels].
Classifier = Callable[[Sequence[Encoding]], Tensor]


def load_model_reward(inputs: Inputs, index: int) -> LoadedReward:
    text = ModelText(inputs, index)
    reward = text.reward
    source = reward.model if reward.revision else str(inputs.reward_folder(index))
    dtype = inputs.job.model.dtype if reward.dtype == "auto" else reward.dtype
    classify = (_on_vllm if reward.engine == "vllm" else _on_transformers)(text, source, dtype)
    exclusive = text.config.num_labels > 1
    exclusive &= text.config.problem_type != "multi_label_classification"

    def score(rollouts: Sequence[Rollout]) -> Tensor:
        scores = classify([text.encode(rollout)[0] for rollout in rollouts]).float()
        if reward.output == "probability":
            scores = scores.softmax(-1) if exclusive else scores.sigmoid()
        return scores[:, text.label]

    def measure(rollout: Rollout) -> tuple[int, bool]:
        encoding, truncated = text.encode(rollout)
        return len(encoding["input_ids"]), truncated

    return LoadedReward(score, measure=measure)


def _on_transformers(text: ModelText, source: str, dtype: str) -> Classifier:
    loaded: Any = AutoModelForSequenceClassification.from_pretrained(
        source,
        revision=text.reward.revision,
        dtype=DTYPES[dtype],
        attn_implementation=exact_attention(text.config),
        output_loading_info=True,
    )
    model, loading = loaded
    refuse_missing_weights(source, loading)
    model.to(find_device()).eval()
    # A logit in bfloat16 has three digits, which would tie most good responses.
    body = set(model.base_model.modules())
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer not in body:
            layer.float().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))
    config = model.config.get_text_config()
    own_pad = getattr(config, "pad_token_id", None)

    @torch.no_grad()
    def classify(rows: Sequence[Encoding]) -> Tensor:
        def padded(lists: list[list[int]], value: int) -> Tensor:
            tensors = [torch.tensor(values) for values in lists]
            return pad_sequence(tensors, batch_first=True, padding_value=value).to(model.device)

        ids = [row["input_ids"] for row in rows]
        # A decoder is read at its last token that is no pad, so without a pad id of its own any
        # id will do that ends no row.
        free = min(set(range(len(rows) + 1)) - {row[-1] for row in ids})
        model.config.pad_token_id = config.pad_token_id = free if own_pad is None else own_pad
        arguments = {
            "input_ids": padded(ids, config.pad_token_id),
            "attention_mask": padded([[1] * len(row) for row in ids], 0),
        }
        if all("token_type_ids" in row for row in rows):
            arguments["token_type_ids"] = padded([row["token_type_ids"] for row in rows], 0)
        logits: Tensor = model(**arguments).logits
        return logits

    return classify


def _on_vllm(text: ModelText, source: str, dtype: str) -> Classifier:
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

    is_decoder = type(text.config) in MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(
        text.config, "type_vocab_size"
    )
    pad = getattr(text.config.get_text_config(), "pad_token_id", None) if is_decoder else None

    def request(row: Encoding) -> tuple[dict[str, list[int]], Any]:
        ids, types = list(row["input_ids"]), row.get("token_type_ids", [])
        # vLLM reads the last token, and transformers the last that is no pad.
        while len(ids) > 1 and ids[-1] == pad:
            ids.pop()
        extra = (
            {"compressed_token_type_ids": compress_token_type_ids(types)} if any(types) else None
        )
        return {"prompt_token_ids": ids}, PoolingParams(use_activation=False, extra_kwargs=extra)

    def classify(rows: Sequence[Encoding]) -> Tensor:
        prompts, settings = map(list, zip(*map(request, rows), strict=True))
        outputs = llm.classify(prompts, pooling_params=settings, use_tqdm=False)
        return torch.tensor([output.outputs.probs for output in outputs])

    return classify
