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
from tests.tiny import write_job


class Bench:
    """An update stage, and the gradient of its last optimiser update."""

    def __init__(self, folder, model, **sections):
        sections["train"] = {"max_grad_norm": 0} | sections.get("train", {})
        self.job = load_job(write_job(folder, model, **sections))
        self.own = oracle.load(model)
        self.policy = load_policy(str(model), torch.float32)
        self.stage = UpdateStage(load_algorithm(Inputs(self.job, folder)), self.policy)
        self.gradient = {}
        self.rows = []
        for name, parameter in self.policy.model.named_parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda p, name=name: self.gradient.update({name: p.grad.clone()})
            )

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
                "step": 1,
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
        return {name: p.detach().clone() for name, p in self.policy.model.named_parameters()}
