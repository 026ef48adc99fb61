"""Assertions on replies."""

from pipeloom.api.problems import TYPE_PREFIX, ProblemDocument


def typed(response, reply_type, status=200):
    """Return a reply's JSON, once its declared type is shown to have the very same fields."""
    assert response.status_code == status, response.text
    reply_type.model_validate_json(response.content, extra="forbid")
    return response.json()


def problem(response, status, kind):
    assert response.headers["content-type"] == "application/problem+json", response.text
    document = typed(response, ProblemDocument, status)
    assert document["status"] == status
    assert document["type"] == (TYPE_PREFIX + kind if kind else "about:blank"), document
    return document
