"""Plotly figures as plain dicts, which are far quicker to build than `graph_objects`.

A colour is written `var(--name)`. The page looks it up in theme.css, so one figure serves both
the light and the dark theme.
"""
