"""Where the dashboard's files are."""

from importlib.resources import files
from pathlib import Path

STATIC_DIR = Path(__file__).with_name("static")


def plotly_path() -> Path:
    """Return the plotly.js that ships inside the plotly package, so that no CDN is needed."""
    return Path(str(files("plotly") / "package_data" / "plotly.min.js"))
