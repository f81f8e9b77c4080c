"""A job file's `algorithm` section, with a file for each algorithm's settings."""

from typing import Annotated, Any

from pydantic import Discriminator, Tag

from rollq.schemas.sections.algorithms.distill import DistillConfig
from rollq.schemas.sections.algorithms.grpo import PRESETS, GrpoConfig
from rollq.schemas.sections.algorithms.online_dpo import OnlineDpoConfig
from rollq.schemas.sections.algorithms.own import OWN_TYPE, OwnConfig
from rollq.schemas.sections.algorithms.ppo import PpoConfig
from rollq.schemas.sections.algorithms.sft import SftConfig
from rollq.schemas.sections.section import Section


def _tag_of(section: Any) -> str:
    """Returns the tag of the class in `AlgorithmConfig` that is to validate a section."""
    if isinstance(section, Section):
        section = section.model_dump()
    if not isinstance(section, dict):
        return "grpo"
    type_name = str(section.get("type", "grpo"))
    if type_name in PRESETS:
        return "grpo"
    if ":" in type_name:
        return OWN_TYPE
    return type_name


AlgorithmConfig = Annotated[
    Annotated[GrpoConfig, Tag("grpo")]
    | Annotated[PpoConfig, Tag("ppo")]
    | Annotated[OnlineDpoConfig, Tag("online_dpo")]
    | Annotated[DistillConfig, Tag("distill")]
    | Annotated[SftConfig, Tag("sft")]
    | Annotated[OwnConfig, Tag(OWN_TYPE)],
    Discriminator(_tag_of),
]
