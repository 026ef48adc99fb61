"""What an export needs to know beyond the plan. Each target names the options that it reads."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from pipeloom.simulator.base.schema import Schema


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {expected}")
        return text

    return AfterValidator(check)


# A pod's host name is the job's name and its index, in at most 63 characters.
_JobName = _matching(
    r"[a-z]([-a-z0-9]{0,48}[a-z0-9])?",
    "up to 50 lower-case letters, digits and inner hyphens, with a letter first",
)
_ClaimName = _matching(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", "a Kubernetes object's name")
_Image = _matching(r"[A-Za-z0-9][\w.:/@+-]{0,511}", "an image's name, such as team/pipeloom:v1")
_PaddleVersion = _matching(r"(2\.6|3)(\.[0-9]+){0,2}|2", "3.3 or 2.6")


class ExportOptions(Schema):
    job_name: Annotated[str, _JobName] | None = None
    """Names the Kubernetes objects and the run's folder. Default: pipeloom."""
    image: Annotated[str, _Image] | None = None
    """The container image. Default: pipeloom:latest."""
    volume_claim: Annotated[str, _ClaimName] | None = None
    """An existing PersistentVolumeClaim for the data and the run. Default: a new one."""
    run_options: dict[str, Any] | None = None
    """An option of `pipeloom run` for the pods, such as steps=1000. May be repeated."""
    paddle_version: Annotated[str, BeforeValidator(str), _PaddleVersion] | None = None
    """The release of Paddle: 3.3 (the default), or 2.6 for its older interface."""

    @property
    def is_for_older_release(self) -> bool:
        return (self.paddle_version or "").startswith("2")
