"""Decides which engine samples a job, and refuses what vLLM cannot do."""

from rollq.pipeline.inputs import Inputs, read_model_config
from rollq.pipeline.system.vllm_setup import LORA_RANKS, has_vllm
from rollq.schemas.errors import InputError
from rollq.schemas.job import Job
from rollq.schemas.sections.section import EngineName

# Of the model types that vLLM knows, the common ones for which it has no LoRA.
WITHOUT_LORA = (
    *("bloom", "falcon", "gpt2", "gptj"),
    *("aria", "cohere2_vision", "gemma3n", "llava_onevision", "qwen2_audio"),
)
# Further options of a peft adapter that vLLM refuses or ignores.
UNSERVED_OPTIONS = (
    *("alora_invocation_tokens", "layer_replication", "lora_bias", "trainable_token_indices"),
    *("use_bdlora", "use_qalora"),
)
# The multimodal model types that vLLM has no code for.
UNKNOWN_WRAPPERS = ("fuyu", "got_ocr2", "mllama")


def default_engine() -> EngineName:
    """Returns what `auto` means on this machine: vLLM if it is installed and there is a GPU."""
    import torch

    return "vllm" if torch.cuda.is_available() and has_vllm() else "transformers"


def check_vllm(job: Job, on_a_worker: bool = False) -> None:
    """Refuses a job that needs vLLM, unless that is installed here or `on_a_worker`."""
    if job.vllm_stages and not (on_a_worker or has_vllm()):
        key = next(iter(job.vllm_stages.values()))
        raise InputError(
            f"{key}: vLLM is not installed here or on any worker. Install it with "
            f"`pip install '.[vllm]'` in rollq's folder, or set {key}=transformers."
        )


def possible_engine(inputs: Inputs) -> str:
    """Returns the job's `generate.engine`, with `auto` as transformers if vLLM cannot sample it.

    It notes why in the findings, and refuses a job that asks vLLM for a policy or a reward model
    that vLLM cannot run.
    """
    job = inputs.job
    for index, reward in enumerate(job.rewards):
        on_vllm = reward.type == "model" and reward.engine == "vllm"
        config = read_model_config(inputs.reward_folder(index)) if on_vllm else {}
        if config.get("model_type") == "distilbert":
            raise InputError(f"rewards.{index}.engine: vLLM has no DistilBERT. Use transformers.")
    reason = why_not_vllm(inputs)
    if reason and job.generate.engine == "vllm":
        raise InputError(f"generate.engine: {reason}. Change that, or use transformers.")
    if not reason or job.generate.engine == "transformers":
        return job.generate.engine
    findings = inputs.read_findings()
    findings.notes["engine"] = f"generate.engine: transformers samples this job, as {reason}."
    inputs.write_findings(findings)
    return "transformers"


def why_not_vllm(inputs: Inputs) -> str | None:
    """Returns the reason why vLLM cannot sample the job's policy, or None if it can."""
    job = inputs.job
    config = read_model_config(inputs.model_folder)
    if config.get("model_type") in UNKNOWN_WRAPPERS:
        return f"vLLM does not have the {config['model_type']} architecture"
    if "text_config" in config and not inputs.keeps_model_whole:
        return "vLLM names the weights of a multimodal model unlike the text model that is trained"
    heads = (config.get("text_config") or config).get("num_attention_heads", 0)
    ranks = job.generate.tensor_parallel_size
    if heads % ranks:
        return f"vLLM cannot split {heads} attention heads over a tensor_parallel_size of {ranks}"
    if job.lora is None:
        return None
    if config.get("model_type") in WITHOUT_LORA:
        return f"vLLM has no LoRA for the {config['model_type']} architecture"
    if inputs.lora_rank > max(LORA_RANKS):
        return f"vLLM takes a LoRA rank of at most {max(LORA_RANKS)}"
    adapter = inputs.adapter_config
    has_biases = adapter.get("bias", "none") != "none"
    if adapter.get("use_dora") or adapter.get("modules_to_save") or has_biases:
        return "vLLM takes no adapter with DoRA, biases or whole modules"
    for option in UNSERVED_OPTIONS:
        if adapter.get(option):
            return f"vLLM takes no adapter with {option}"
    return inputs.read_findings().why_not_vllm
