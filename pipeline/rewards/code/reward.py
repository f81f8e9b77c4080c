"""Loads the `code` reward, which grades many rollouts at once."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from rollq.pipeline.data.columns import Row
from rollq.pipeline.inputs import Inputs
from rollq.pipeline.rewards.code.finding import find_solution
from rollq.pipeline.rewards.code.grading import Grader
from rollq.pipeline.rewards.code.layouts import tests_of
from rollq.pipeline.rewards.code.tests import UnusableTests
from rollq.pipeline.rewards.interface import LoadedReward, Outcome, Rollout
from rollq.pipeline.rewards.prompt_texts import PromptTexts
from rollq.pipeline.rewards.reasoning import OPENING
from rollq.pipeline.system.sandbox.errors import SandboxFailure
from rollq.pipeline.system.sandbox.sandbox import Sandbox
from rollq.schemas.errors import ServiceAway
from rollq.schemas.sections.code_reward import CodeReward
from rollq.schemas.sections.sandbox import SandboxConfig


def load_code_reward(inputs: Inputs, index: int) -> LoadedReward:
    reward = inputs.job.rewards[index]
    assert reward.type == "code"
    prompts = PromptTexts(inputs)
    scorer = CodeScorer(reward, inputs.job.sandbox)

    def whole_response(rollout: Rollout) -> str:
        # The prompt may have begun the reasoning.
        open_tag = prompts.open_tag(rollout["data"])
        return (open_tag if OPENING.match(open_tag) else "") + rollout["response"]

    return LoadedReward(
        lambda rollouts: scorer.score([(one["data"], whole_response(one)) for one in rollouts])
    )


class CodeScorer:
    """Scores responses against the tests in their rows, as many at once as the sandbox runs."""

    def __init__(self, reward: CodeReward, config: SandboxConfig) -> None:
        self._sandbox = Sandbox(config)
        self._grader = Grader(reward, self._sandbox)
        # A reward that may fail on every rollout goes on without its server.
        self._waits_for_server = reward.max_failed_fraction < 1

    def score(self, responses: Sequence[tuple[Row, str]]) -> list[Outcome]:
        """Returns an outcome for each row and response. Raises ServiceAway to wait for a server."""
        threads = ThreadPoolExecutor(self._sandbox.concurrency, "code")
        try:
            futures = []
            for row, response in responses:
                # In this thread, as Python's parser and its warnings are not safe in several.
                tests = tests_of(row)
                solution = find_solution(response, tests)
                futures.append(threads.submit(self._grader.grade, tests, solution))
            return list(map(self._outcome_of, futures))
        finally:
            threads.shutdown(cancel_futures=True)

    def _outcome_of(self, future: Future[Outcome]) -> Outcome:
        try:
            return future.result()
        except UnusableTests as error:
            return Outcome(error=f"the row {error}")
        except (SandboxFailure, ServiceAway) as error:
            if isinstance(error, ServiceAway) and self._waits_for_server:
                raise
            return Outcome(error=str(error))
