"""YaRN (Peng et al., 2023), with which DeepSeek's models stretch their rotary positions."""

import math
from typing import Annotated

from pydantic import Field

from pipeloom.simulator.base.schema import AS_NUMBER, Count, PositiveAmount, Schema


class Yarn(Schema):
    """The names are those of a config's `rope_scaling`, but for `original_context`."""

    factor: Annotated[float, Field(ge=1, le=1e9), AS_NUMBER]
    original_context: Count
    beta_fast: PositiveAmount = 32.0
    """A feature that turns more often than this within the original context keeps its speed."""
    beta_slow: PositiveAmount = 1.0
    """One that turns less often is slowed by the whole factor."""
    truncate: bool = True
    """Widen the range between those two to whole features."""
    mscale: PositiveAmount | None = None
    mscale_all_dim: PositiveAmount | None = None
    attention_factor: PositiveAmount | None = None

    @property
    def rotary_scale(self) -> float:
        """What the rotated part of a query, and of a key, is multiplied by."""
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._sharpening(self.mscale) / self._sharpening(self.mscale_all_dim)
        return self._sharpening(1)

    @property
    def score_scale(self) -> float:
        """What the whole score is multiplied by."""
        return self._sharpening(self.mscale_all_dim or 0) ** 2

    def _sharpening(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(self.factor)
