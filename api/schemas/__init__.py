"""The response models, for the OpenAPI document.

They describe responses and never build them: a command's JSON passes through untouched, and tests
hold each type equal to it. Clients should expect new fields.
"""

from pydantic import BaseModel, ConfigDict


class Reply(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)
