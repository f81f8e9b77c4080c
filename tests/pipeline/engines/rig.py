"""Drives an engine on a tiny model, and checks its log-probs against the model's own."""

import contextlib
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

from rollq.pipeline.engines.interface import Request, Sampling
from rollq.pipeline.stages.job_stages import JobStages
from rollq.pipeline.versions import START, Version
from tests import oracle
from tests.devices import CPU
from tests.drivers import gather
from tests.tiny import BOS, END, EOS, FOR_VLLM, ids, make_model, write_job

SAMPLING = Sampling(temperature=1.0, top_k=0, top_p=1.0)
EOS_IDS = frozenset({EOS, END})
SHORT = [BOS, *ids("c", "d")]
LONG = [BOS, *ids(*"bcdefgh0123" * 13)]
LORA = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)


def responses_to(engine, requests, version=START, sampling=SAMPLING):
    """Starts an engine, and returns its response to each request."""
    engine.start(version, sampling)
    for request in requests:
        engine.add(request)
    finished = {}
    while len(finished) < len(requests):
        finished |= engine.take()
    return [finished[request] for request in requests]


def _in_lists(response):
    """Checks that an engine gave arrays, and returns the response with lists, which compare."""
    assert (response.token_ids.dtype, response.logprobs.dtype) == (np.int32, np.float32)
    return replace(
        response, token_ids=response.token_ids.tolist(), logprobs=response.logprobs.tolist()
    )


class Rig:
    """An engine, with the model that it samples as transformers itself loads it."""

    def __init__(self, folder, engine, lora=None, device=CPU, **generate):
        shipped = {"top_k": 1, "repetition_penalty": 5.0, "eos_token_id": EOS}
        self.model = make_model(folder / "model", generation=shipped, **FOR_VLLM)
        job = write_job(folder, self.model, generate={"engine": engine, **generate}, lora=lora)
        self.folder = folder
        self.device = device
        self.job_stages = JobStages(gather(job, f"model.dtype={device.dtype_name}"))
        self.own = oracle.load(self.model)

    def sample(self, prompts, version=START, max_new_tokens=8, stop=(), **settings):
        requests = [
            Request(prompt, seed, max_new_tokens, EOS_IDS, stop)
            for seed, prompt in enumerate(prompts)
        ]
        sampling = replace(SAMPLING, **settings)
        responses = responses_to(self.job_stages.engine, requests, version, sampling)
        return list(map(_in_lists, responses))

    def new_version(self, number):
        """Makes other weights, and returns them as a version and as a plain model."""
        torch.manual_seed(number)
        own, folder = oracle.load(self.model), self.folder / f"version-{number}"
        if self.job_stages.inputs.job.lora:
            own = peft.get_peft_model(own, LORA).eval()
        else:
            for parameter in own.parameters():
                parameter.data += torch.randn_like(parameter) / 20
            own.generation_config.top_k = None
        own.save_pretrained(folder)
        return Version(number, str(number), lambda: contextlib.nullcontext(folder)), own

    def assert_logprobs(self, own, version=START, temperature=0.7):
        prompts = [SHORT, LONG] * 3
        tolerance = self.device.within(2e-4, 0.15)
        responses = self.sample(prompts, version, temperature=temperature, top_k=5, top_p=0.9)
        for prompt, response in zip(prompts, responses, strict=True):
            expected = oracle.logprobs(own, prompt, response.token_ids, temperature)
            assert response.logprobs == pytest.approx(expected.tolist(), abs=tolerance)
            tables = oracle.distributions(own, prompt, response.token_ids, temperature)
            for table, token in zip(tables, response.token_ids, strict=True):
                # Rounding may swap two tokens, or move the cut.
                slack = self.device.within(0, tolerance)
                likelier = table.exp()[table > table[token] + slack].sum()
                assert likelier < (0.9 + slack / 2) * table.exp().topk(5)[0].sum()
