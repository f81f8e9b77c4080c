"""Estimates the bytes of a policy's weights, and of its forward and backward passes."""

from rollq.pipeline.models.fast_path.cpu_linear import pays_to_pack
from rollq.pipeline.models.footprint.sizes import LayerSizes, ModelSizes
from rollq.pipeline.models.output_head import logits_per_chunk
from rollq.schemas.job import Job
from rollq.schemas.plans import plan_of

FLOAT32 = 4
BFLOAT16 = 2
# Four bits, and a share of the scale of a block of 64.
NF4 = 0.5625
# A trained weight, its gradient and AdamW's two moments, all in float32.
TRAINED_WEIGHT = 4 * FLOAT32
# What is alive at once for each logit of a chunk.
LOGIT_BYTES = 3.5 * FLOAT32
# What transformers' own recurrence keeps for the backward pass, for each channel and token.
RECURRENCE_BYTES = 64
# What a recurrent layer keeps of a sequence that is being decoded, for each channel.
RECURRENT_STATE_BYTES = 256
# A device also holds CUDA's and NCCL's own memory, and the holes between tensors.
USABLE_SHARE = 0.95
RUNTIME_BYTES = 1e9


def usable_bytes(device_bytes: int) -> float:
    """Returns how much of a device's memory tensors can count on."""
    return USABLE_SHARE * device_bytes - RUNTIME_BYTES


class Footprint:
    """The bytes that a job's policy takes on a GPU of `gpu_bytes`, or with None on a CPU."""

    def __init__(self, job: Job, sizes: ModelSizes, gpu_bytes: int | None) -> None:
        self.job = job
        self.sizes = sizes
        self._gpu_bytes = gpu_bytes
        self.is_fused = plan_of(job) == "fused"
        self._is_reduced = job.model.dtype == "bfloat16"
        self.number_bytes = BFLOAT16 if self._is_reduced else FLOAT32
        self._linear_weights = sum(layer.linear_weights for layer in sizes.layers)
        self._head_weights = sizes.vocabulary * sizes.width

    def model_bytes(self) -> float:
        """Returns the bytes of one copy of the policy that is not trained, with any adapter."""
        adapter = FLOAT32 * self.sizes.trained_weights if self.job.lora else 0
        return self._frozen_bytes() + adapter

    def scoring_bytes(self, *, trains: bool) -> float:
        """Returns the bytes of the models that score and decode, beyond any that is trained."""
        job = self.job
        decodes = job.algorithm.samples_responses and job.generate.engine != "vllm"
        if self.is_fused and not decodes:
            return 0
        if job.lora:
            # One frozen model serves every stage, and is the reference without its adapter.
            return 0 if trains else self.model_bytes()
        has_reference = job.needs_reference and not self.is_fused
        uses_trained_model = trains and not self._is_reduced and not job.train.staleness
        copies = int(has_reference) + int(not uses_trained_model)
        return copies * self.model_bytes()

    def forward_bytes(self, tokens: int) -> float:
        """Returns the most that a pass without gradients has alive at once, apart from weights."""
        return max(self.layer_forward_bytes(tokens), self._logit_bytes(tokens))

    def layer_forward_bytes(self, tokens: int) -> float:
        """Returns the most that a decoder layer has alive at once, without gradients."""
        # It frees as it goes, so about half of what a backward pass would need is there.
        return tokens * max(self._kept(layer, self.number_bytes) for layer in self.sizes.layers) / 2

    def cache_bytes(self, tokens: int, *, beyond_window: int) -> float:
        """Returns the bytes of the keys and values of one sequence.

        A layer with a sliding window keeps that, and up to `beyond_window` tokens more.
        """
        cached = sum(
            min(tokens, window + beyond_window) if window else tokens
            for window in self.sizes.windows
        )
        return self.number_bytes * self.sizes.cached_per_layer * cached

    def recurrent_state_bytes(self) -> float:
        """Returns the bytes that recurrent layers keep of one sequence, at any length."""
        return RECURRENT_STATE_BYTES * sum(layer.recurrent_channels for layer in self.sizes.layers)

    def decode_bytes(self, sequences: int, prompt_tokens: int) -> float:
        """Returns what the transformers engine needs to decode sequences, apart from weights."""
        generate = self.job.generate
        # The fast path keeps a prompt's keys once for its group. Any row may be a group's last.
        prompts = min(sequences, self.job.prompts_per_batch) if self.sizes.is_fast else sequences
        tokens = prompts * prompt_tokens + sequences * generate.max_new_tokens
        states = sequences * self.recurrent_state_bytes()
        cache = self.cache_bytes(tokens, beyond_window=tokens) + states
        return cache + self._logit_bytes(sequences) + self._packed_bytes()

    def training_bytes(self, ranks: int = 1) -> float:
        """Returns a rank's bytes of weights, gradients, AdamW's state and any fused reference."""
        sizes = self.sizes
        trained = TRAINED_WEIGHT * sizes.trained_weights
        if not self.job.lora:
            untrained = FLOAT32 * (sizes.weights - sizes.trained_weights)
            reference = self.model_bytes() if self.is_fused and self.job.needs_reference else 0
            return (trained + untrained + reference) / ranks
        # Every rank has all weights that are in 4 bits.
        unsharded = NF4 * sizes.four_bit_weights
        return unsharded + (trained + self._frozen_bytes() - unsharded) / ranks

    def update_bytes(self, tokens: int, ranks: int = 1, *, checkpointing: bool) -> float:
        """Returns a rank's peak in an update whose largest micro-batch has so many tokens."""
        sizes = self.sizes
        # Alone, master weights compute under autocast. Ranks gather them already rounded.
        has_autocast_copies = self._is_reduced and ranks == 1 and not self.job.lora
        stream_bytes = FLOAT32 if has_autocast_copies else self.number_bytes
        copy_bytes = BFLOAT16 if has_autocast_copies else 0
        # The copies of a layer's experts go with its activations. The others last the whole pass.
        kept_by_layer = [
            tokens * self._kept(layer, stream_bytes) + copy_bytes * layer.expert_weights
            for layer in sizes.layers
        ]
        copies = copy_bytes * self._linear_weights
        layer_weights = max(layer.weights for layer in sizes.layers)

        if checkpointing:
            kept = float(tokens * stream_bytes * sizes.width * len(sizes.layers))
            # A layer runs again, and then has gradients beside what it kept.
            in_layers = max(copies, 1.5 * max(kept_by_layer))
        else:
            kept = sum(kept_by_layer) + copies
            in_layers = 0.5 * max(kept_by_layer)
        in_head = self._logit_bytes(tokens) + 4 * FLOAT32 * tokens * sizes.width
        if not self.job.lora:
            # A new gradient is whole before it is added to the one so far.
            in_layers += stream_bytes * layer_weights
            in_head += (FLOAT32 + self.number_bytes) * self._head_weights
        passing = max(in_layers, in_head)
        return self.training_bytes(ranks) + self._gathered_bytes(ranks) + kept + passing

    def _packed_bytes(self) -> float:
        """Returns the bytes of the copy of its weights that a CPU may decode with."""
        weights = self._linear_weights + self._head_weights
        may_pack = self.sizes.is_fast and not self._gpu_bytes and not self._is_reduced
        has_copy = may_pack and pays_to_pack(weights, self.job.most_new_tokens)
        return FLOAT32 * weights if has_copy else 0

    def _frozen_bytes(self) -> float:
        quantised = self.sizes.four_bit_weights
        return NF4 * quantised + self.number_bytes * (self.sizes.weights - quantised)

    def _gathered_bytes(self, ranks: int) -> float:
        """Returns a rank's bytes of the weights that are whole during a pass, with gradients."""
        if ranks == 1:
            return 0
        layers = [layer.weights for layer in self.sizes.layers]
        # What is in no layer stays whole, beside one layer and the next.
        gathered = self.sizes.weights - sum(layers) + 2 * max(layers)
        reducing = 0 if self.job.lora else FLOAT32 * max(layers)
        return self.number_bytes * gathered + reducing

    def _kept(self, layer: LayerSizes, stream_bytes: int) -> float:
        """Returns the bytes that a layer keeps of one token for its backward pass."""
        # A norm computes in float32. To train its weights, it keeps its result too.
        norm_bytes = FLOAT32 + (0 if self.job.lora else stream_bytes)
        return (
            self.number_bytes * (layer.linear_numbers + layer.expert_numbers)
            + norm_bytes * layer.norm_numbers
            + RECURRENCE_BYTES * layer.recurrent_channels
        )

    def _logit_bytes(self, rows: int) -> float:
        logits = min(rows * self.sizes.vocabulary, logits_per_chunk(self._gpu_bytes))
        return LOGIT_BYTES * logits
