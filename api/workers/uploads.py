"""The files in an upload. Unpacked in a worker, since a form of many megabytes takes a while."""

from email import message_from_bytes

from pipeloom.api.limits import MAX_UPLOADED_FILES
from pipeloom.simulator.base.errors import InputError, LimitError


def files_in(content_type: str, body: bytes) -> dict[str, bytes]:
    """Return a multipart form's files by name. Any other body is one file."""
    if not content_type.lower().startswith("multipart/"):
        return {"trace": body}
    header = f"Content-Type: {content_type}\r\n\r\n".encode()
    try:
        form = message_from_bytes(header + body)
    except RecursionError:
        raise LimitError("the form is nested too deeply.") from None
    parts = [part for part in form.walk() if not part.is_multipart()]
    if form.defects or not parts:
        raise InputError("the form is empty or cut short. Send a part for each trace.")
    if len(parts) > MAX_UPLOADED_FILES:
        raise LimitError(f"{len(parts):,} files are above the limit of {MAX_UPLOADED_FILES:,}.")
    files: dict[str, bytes] = {}
    for number, part in enumerate(parts, start=1):
        name, content = part.get_filename() or "trace", part.get_payload(decode=True)
        assert isinstance(content, bytes)
        # Each rank's trace may have the same name in a folder of its own.
        files[f"{name} (part {number})" if name in files else name] = content
    return files
