"""The update stage on made-up rollouts."""

import random

import pyarrow as pa
import torch

from rollq.pipeline.algorithms.registry import load_algorithm
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.metrics.statistics import rollout_metrics
from rollq.pipeline.models.weights.loading import load_policy
from rollq.pipeline.stages.update import UpdateStage
from rollq.schemas.job_file import load_job
from rollq.schemas.metrics import check_metrics
from rollq.schemas.report import Report
from rollq.schemas.rollouts import schema_after
from tests import oracle
from tests.devices import CPU, on_cpu
from tests.tiny import write_job


class Bench:
    """An update stage on a device, and the gradient of its last optimiser update, on the CPU.

    Its weights are float32, and it computes in the device's precision. In bfloat16 the stage takes
    its own log-probs for the old ones, unless the rollouts are `stale`: from a version before.
    """

    def __init__(self, folder, model, device=CPU, stale=False, **sections):
        self.device = device
        self._step = 2 if stale else 1
        sections["train"] = {"max_grad_norm": 0, "recompute": "separate"} | sections.get(
            "train", {}
        )
        dtype = f"model.dtype={device.dtype_name}"
        self.job = load_job(write_job(folder, model, **sections), [dtype])
        self.own = oracle.load(model)
        self.policy = load_policy(
            str(model), device.dtype, trainable=True, device=torch.device(device.type)
        )
        self.stage = UpdateStage(load_algorithm(Inputs(self.job, folder)), self.policy)
        self.gradient = {}
        self.rows = []
        step = self.stage.optimiser.step

        def note_gradient_and_step(*arguments):
            named = self.policy.model.named_parameters()
            self.gradient |= {name: on_cpu(p.grad) for name, p in named if p.grad is not None}
            return step(*arguments)

        self.stage.optimiser.step = note_gradient_and_step

    def add(
        self,
        reward,
        length=3,
        group=0,
        truncated=False,
        log_ratio=0.0,
        ref_gap=0.0,
        sampler_gap=0.0,
    ):
        """Adds a rollout of random tokens.

        Each of the last three is a number or one for each token: new less old log-probs, the
        reference's less new, and old less the sampler's.
        """
        prompt = [0, 5 + group]
        response = random.Random(len(self.rows)).choices(range(4, 18), k=length)
        new = oracle.logprobs(self.own, prompt, response).detach()
        old = (new - torch.tensor(log_ratio)).tolist()
        self.rows.append(
            {
                "step": self._step,
                "version": 0,
                "row": 0,
                "group": group,
                "rollout": len(self.rows),
                "data": "",
                "prompt": "",
                "prompt_ids": prompt,
                "prompt_truncated": False,
                "response": "",
                "response_ids": response,
                "finish_reason": "length" if truncated else "stop",
                "loss_mask": [True] * length,
                "reward": reward,
                "score_share_of_a": reward,
                "logprobs": old,
                "entropy": old,
                "sampler_logprobs": (torch.tensor(old) - torch.tensor(sampler_gap)).tolist(),
                "ref_logprobs": (new + torch.tensor(ref_gap)).tolist(),
            }
        )

    def run(self):
        """Trains on the rollouts in a shuffled order, and returns the step's metrics."""
        self.report = Report()
        rows = random.Random(0).sample(self.rows, len(self.rows))
        rollouts = pa.Table.from_pylist(rows, schema_after("logprob", self.job))
        table = self.stage(rollouts, self.report)
        self.out = table.to_pylist()
        metrics = rollout_metrics(table, self.job, []) | self.report.metrics
        check_metrics(metrics, self.job)
        return metrics

    def weights(self):
        return {name: on_cpu(p) for name, p in self.policy.model.named_parameters()}
