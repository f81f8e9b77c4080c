"""Starts ranks for a job, and reads what a trainer holds."""

import contextlib

from safetensors.torch import load_file

from rollq.pipeline.training.ranks import group, launch
from rollq.pipeline.training.ranks.nodes import Nodes

# A rule, as a function of the user's would need a process of its own.
REWARDS = [{"type": "regex", "pattern": "a"}]


@contextlib.contextmanager
def ranks_for(stages, count=2):
    trainer = group.RankGroup(launch.listen(Nodes(count)), Nodes(count), "job", stages.inputs)
    try:
        yield trainer
    finally:
        trainer.stop()


def rollouts_of(stages, step=1):
    """Returns a step that version 0 has sampled, ready for its update."""
    return stages.logprob(stages.reward(stages.generate(step)))


def state_of(trainer, folder):
    """Saves a trainer's version and checkpoint, and returns the tensors of each file."""
    (folder / "version").mkdir(parents=True)
    trainer.mark_trained(folder.name)
    trainer.copy_weights()(folder / "version")
    trainer.save_checkpoint(folder)
    return [load_file(file) for file in sorted(folder.rglob("*.safetensors"))]


def checkpoint_of(trainer, folder):
    """Saves a trainer's checkpoint, and returns all of its tensors by key."""
    folder.mkdir()
    trainer.save_checkpoint(folder)
    shards = [load_file(file) for file in folder.glob("*.safetensors")]
    return {key: tensor for shard in shards for key, tensor in shard.items()}
